"""Runs each cell in a process of its own, so that not even a crash reaches the others."""

import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from orchestrator.journal import Tally
from orchestrator.run_folder import RunFolder
from orchestrator.sweeps.cells import Cell, News, plan_of
from peer.errors import RunError, UserError

_NEWS_GAP_S = 0.25
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["orchestrator.simulation", __name__])


class _Running(NamedTuple):
    cell: Cell
    process: BaseProcess
    slot: int


def run_in_processes(cells: Sequence[Cell], root: Path, jobs: int | None = None) -> Generator[News]:
    jobs = jobs or max(1, len(os.sched_getaffinity(0)) // max(cell.threads for cell in cells))
    waiting, running = deque(cells), dict[Connection, _Running]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                slot = min(set(range(jobs)) - {each.slot for each in running.values()})
                cell, (reader, writer) = waiting.popleft(), _CONTEXT.Pipe(duplex=False)
                arguments = (cell, root.absolute(), slot, dict(os.environ), writer)
                process = _CONTEXT.Process(target=_work, args=arguments)
                process.start()
                writer.close()
                running[reader] = _Running(cell, process, slot)
                yield News(cell.name)
            ready = wait(list(running))
            for reader in [reader for reader in running if reader in ready]:
                if (news := _hear(reader, running[reader])).has_ended:
                    running.pop(reader).process.join()
                    reader.close()
                yield news
    finally:
        for each in running.values():
            each.process.kill()
            each.process.join()


def _hear(reader: Connection, source: _Running) -> News:
    try:
        news: News = reader.recv()
    except EOFError:
        source.process.join()
        code = source.process.exitcode or 0
        how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        return News(source.cell.name, has_ended=True, error=f"Its process {how}.")
    return news


def _work(cell: Cell, root: Path, slot: int, environment: dict[str, str], out: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears it too, and ends this process
    os.dup2(2, 1)  # standard output is for the sweep's results
    os.environ.update(environment)
    error = ""
    try:
        _simulate(cell, root / cell.name, slot, out)
    except (UserError, RunError, OSError) as failure:
        error = str(failure)
    sys.stdout.flush()
    with suppress(BrokenPipeError):
        out.send(News(cell.name, has_ended=True, error=error))


def _simulate(cell: Cell, folder: Path, slot: int, out: Connection) -> None:
    from orchestrator.experiment import Experiment
    from orchestrator.simulation import simulate

    if Cell.of(cell.values).name != cell.name:
        raise UserError("Its code or edge list is not as it was where the sweep began.")
    plan, due_s = plan_of(cell.values), 0.0
    if plan.settings.device in ("auto", "cuda"):
        _take_a_gpu(slot)

    def tell(tally: Tally) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + _NEWS_GAP_S
            out.send(News(cell.name, tally.visit.get("updates", 0)))  # fails once the sweep is dead

    Experiment(RunFolder(folder, plan), tell).conduct(simulate)


def _take_a_gpu(slot: int) -> None:
    import torch

    if (count := torch.cuda.device_count()) > 1:  # asking does not start CUDA
        visible = os.environ.get(_VISIBLE_GPUS) or ",".join(map(str, range(count)))
        os.environ[_VISIBLE_GPUS] = visible.split(",")[slot % count]
