"""`python -m orchestrator.faults`: plays many schedules, or replays one as a transcript."""

import multiprocessing
import os
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated

import typer

from orchestrator.faults.promises import BrokenPromiseError
from orchestrator.faults.schedule import Schedule


def _play(schedule: Schedule) -> str | None:
    try:
        schedule.play()
    except BrokenPromiseError as broken:
        return f"broken at {schedule.network.now_s:.3f} s: promise {broken}"
    return None


def _outcome(seed: int) -> tuple[str, str | None]:
    schedule = Schedule(seed)
    size = len(schedule.network.graph)
    return f"{schedule.kind} of {size if size > 8 else 'up to 8'}", _play(schedule)


def main(
    schedules: Annotated[int, typer.Option(min=1, help="How many seeds to play.")] = 1000,
    first_seed: int = 0,
    processes: Annotated[int, typer.Option(min=1)] = os.cpu_count() or 1,
    replay: Annotated[int | None, typer.Option(help="Print this seed's transcript.")] = None,
) -> None:
    if replay is not None:
        schedule = Schedule(replay, transcribe=True)
        failure = _play(schedule)
        print(schedule.transcript, failure or "no promise broken", sep="\n")
        raise typer.Exit(failure is not None)
    seeds, started_s = range(first_seed, first_seed + schedules), time.monotonic()
    graphs, failures = Counter[str](), 0
    # A fresh process could not import this module.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for seed, (graph, failure) in zip(
            seeds, pool.map(_outcome, seeds, chunksize=20), strict=True
        ):
            graphs[graph] += 1
            if failure:
                failures += 1
                print(f"--replay {seed}: {graph}, {failure}", flush=True)
    per_minute = 60 * schedules / (time.monotonic() - started_s)
    print(", ".join(f"{graph}: {count}" for graph, count in sorted(graphs.items())))
    print(f"{failures} of {schedules} broke a promise; {per_minute:,.0f} schedules a minute")
    raise typer.Exit(failures > 0)


if __name__ == "__main__":
    typer.run(main)
