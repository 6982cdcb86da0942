"""Runs cells on a Ray cluster. Their folders go there and back, so no disk need be shared."""

import logging
import socket
import time
from collections import Counter, deque
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue

from orchestrator.sweeps.cells import Cell, News
from orchestrator.sweeps.processes import run_in_processes
from orchestrator.sweeps.snapshots import Snapshot, restore, snapshot
from peer.addresses import host_and_port
from peer.errors import RunError, UserError

_MAX_SUBMITTED = 1000
_ATTEMPTS = 3
_POLL_S, _DIAL_S = 0.2, 20
_LEAST_SNAPSHOT_GAP_S, _SNAPSHOTS_SHARE_OF_TIME = 2.0, 0.01


def run_on_ray(
    cells: Sequence[Cell], root: Path, jobs: int | None, address: str, gpus: float | None
) -> Generator[News]:
    """`gpus` is each cell's share: by default one, if the cluster has any."""
    try:
        if address != "auto":  # Ray would try a dead address for minutes, deaf to signals
            socket.create_connection(host_and_port(address.removeprefix("ray://")), _DIAL_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RayError, ValueError) as error:
        raise UserError(f"Cannot join a Ray cluster at {address}: {error}") from None
    try:
        gpus = min(1, ray.cluster_resources().get("GPU", 0)) if gpus is None else gpus
        yield from _submit(cells, root, jobs or _MAX_SUBMITTED, gpus)
    except (RayError, ConnectionError) as error:
        raise RunError(f"The Ray cluster is lost. The same command resumes. {error}") from None
    finally:
        ray.shutdown()


def _submit(cells: Sequence[Cell], root: Path, jobs: int, gpus: float) -> Generator[News]:
    # On the head, since the cluster outlives any other node.
    queue = Queue(actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}})
    # Ray's own retry would start from the folder as it was at first.
    task = ray.remote(max_retries=0)(_on_node)
    waiting, running, attempts = deque(cells), dict[Any, Cell](), Counter[str]()
    while waiting or running:
        while waiting and len(running) < jobs:
            cell = waiting.popleft()
            attempts[cell.name] += 1
            own_gpus = 0 if cell.values.get("device") == "cpu" else gpus
            submitted = task.options(num_cpus=cell.threads, num_gpus=own_gpus).remote(
                cell, snapshot(root / cell.name), queue, version("rwpeer")
            )
            running[submitted] = cell
        ended, _ = ray.wait(list(running), timeout=_POLL_S)
        for news, files in queue.get_nowait_batch(queue.size()):
            restore(files, root / news.cell)
            yield news
        for each in ended:
            cell = running.pop(each)
            try:
                news, files = ray.get(each)
                restore(files, root / cell.name)
            except RayError as error:
                if not isinstance(error, RayTaskError) and attempts[cell.name] < _ATTEMPTS:
                    waiting.appendleft(cell)
                    continue
                cause = error.cause if isinstance(error, RayTaskError) else error
                news = News(cell.name, has_ended=True, error=f"On its node: {cause}")
            yield news


def _on_node(cell: Cell, files: Snapshot, queue: Queue, wanted: str) -> tuple[News, Snapshot]:
    if (found := version("rwpeer")) != wanted:
        raise UserError(f"rwpeer is {found} there, and {wanted} here.")
    with TemporaryDirectory() as root, closing(run_in_processes([cell], Path(root))) as heard:
        restore(files, folder := Path(root, cell.name))
        due_s = time.monotonic() + _LEAST_SNAPSHOT_GAP_S
        while not (news := next(heard)).has_ended:
            files, began_s = {}, time.monotonic()
            if began_s >= due_s:
                with suppress(FileNotFoundError):  # the run is just ending
                    files = snapshot(folder)
            queue.put((news, files))
            if files:
                gap_s = (time.monotonic() - began_s) / _SNAPSHOTS_SHARE_OF_TIME
                due_s = began_s + max(_LEAST_SNAPSHOT_GAP_S, gap_s)
        return news, snapshot(folder)
