"""What the protocol costs real daemons, under default timeouts, with a task that takes no time."""

import asyncio
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil
import typer

from benchmarks.fleet import Fleet

TASK = Path(__file__).parents[1] / "tests" / "tiny_task.py"
_SETTINGS = {"task": str(TASK), "algorithm": "localized-sam", "threads": 1}
app = typer.Typer()


def measure(
    how: Callable[[Fleet], Awaitable[None]], peers: int, ballast_bytes: int = 0, **settings: Any
) -> None:
    async def run(fleet: Fleet) -> None:
        for folder in fleet.folders if ballast_bytes else []:
            (folder.path / "ballast").write_text(str(ballast_bytes))
        fleet.start()
        await fleet.until(0, lambda status: status["updates"] > 0, timeout_s=300)
        await how(fleet)

    with (
        tempfile.TemporaryDirectory() as root,
        Fleet(Path(root, "net"), peers, **_SETTINGS, **settings) as fleet,
    ):
        asyncio.run(run(fleet))


@app.command()
def heartbeats(topology: str = "ring") -> None:
    """Counts all bytes on the loopback interface, so give it a network namespace of its own."""

    async def report(fleet: Fleet, when: str, duration_s: int) -> None:
        await asyncio.sleep(30)  # past the news of the last change
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        await asyncio.sleep(duration_s)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        links = sum(map(len, fleet.folders[0].graph.neighbours)) / 2
        print(
            f"{when}: {sent / links / duration_s:.1f} bytes a second per link, both ways together"
        )

    async def how(fleet: Fleet) -> None:
        fleet.switch("hold")
        await report(fleet, "in a run", 60)
        fleet.switch("hold", on=False)
        await fleet.finished(timeout_s=300)
        await report(fleet, "after it", 180)

    measure(how, 20, updates=20_000, topology=topology)


@app.command()
def takeover(deaths: int = 6) -> None:
    """From the holder's death to the end of the next visit."""

    async def how(fleet: Fleet) -> None:
        for death in range(deaths):
            holder, silent = death % len(fleet.everyone), death % 2 == 1
            await fleet.hold_at(holder)
            last = fleet.visits()[-1]
            (fleet.freeze if silent else fleet.kill)(holder)
            died_s = time.time()
            fleet.switch("hold", on=False)
            await fleet.until(last.peer, lambda s, at=last.updates: s["updates"] > at)  # type: ignore[misc]
            await asyncio.sleep(3)
            after = [visit for visit in fleet.visits() if visit.ended_s > died_s]
            gaps_s = [b.ended_s - a.ended_s for a, b in itertools.pairwise(after)]
            print(
                f"{'frozen' if silent else 'killed'}: on after {after[0].ended_s - died_s:.1f} s "
                f"with update {after[0].updates}, from {last.updates}; visits then came every "
                f"{1000 * statistics.median(gaps_s):.0f} ms, at worst {1000 * max(gaps_s):.0f} ms"
            )
            (fleet.thaw if silent else fleet.start)(holder)
            await fleet.until(holder, lambda status: not status["down"])

    measure(how, 6, updates=10**7)


@app.command()
def slow_link(megabytes: int = 20) -> None:
    """One hop of a large model. Run it in a network namespace whose loopback is throttled."""

    async def how(fleet: Fleet) -> None:
        began_s = time.monotonic()
        while len(fleet.visits()) < 2:
            await asyncio.sleep(0.5)
        failures = sum(
            fleet.log(peer).count(" failed") + fleet.log(peer).count("no link") for peer in (0, 1)
        )
        print(f"{megabytes} MB in {time.monotonic() - began_s:.0f} s, with {failures} failures")

    measure(how, 2, ballast_bytes=megabytes * 10**6)


@app.command()
def soak(hops: int = 10_000) -> None:
    """One of four peers' memory, open files and state folder."""

    async def how(fleet: Fleet) -> None:
        process = psutil.Process(fleet.processes[0].pid)
        for goal in (hops // 20, hops // 2, hops):
            await fleet.until(0, lambda s, goal=goal: s["hops"] >= goal, timeout_s=1800)  # type: ignore[misc]
            await fleet.hold_at(1)
            stored = sum(
                file.stat().st_size for file in os.scandir(fleet.folders[0].path / "state")
            )
            memory_mib, files = process.memory_info().rss / 2**20, process.num_fds()
            print(f"{goal} hops: {memory_mib:.1f} MiB, {files} open files, {stored} bytes of state")
            fleet.switch("hold", on=False)

    measure(how, 4, updates=10**7)


if __name__ == "__main__":
    app()
