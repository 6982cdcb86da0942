"""`rwpeer serve`: checks a peer's folder, then runs its daemon until a signal ends it."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from filelock import FileLock, Timeout

from peer.addresses import host_and_port
from peer.errors import UserError
from peer.folder import PeerFolder
from peer.loading import OutlivedError, load_attended
from peer.logs import LogFormat, log_as

if TYPE_CHECKING:
    from peer.host import Part
    from peer.learning.learner import Learner

LOCK_FILE = ".lock"
_log = logging.getLogger(__name__)


def lock_folder(folder: Path) -> FileLock:
    """Held until it is released or its process ends."""
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another rwpeer process is already using {folder}.") from None
    return lock


def load_learner(folder: PeerFolder) -> Learner:
    # Imported this late so that other mistakes are reported at once.
    from peer.learning.learner import Learner
    from peer.learning.memory import tune_allocator
    from peer.tasks.task import Task

    tune_allocator()
    task = Task(folder.settings, folder.path, folder.starting_weights)
    return Learner(task, folder.settings, folder.shards)


def serve(path: Path, metrics: str | None = None, log_format: LogFormat = "text") -> NoReturn:
    """`metrics` is the address for Prometheus."""
    folder = PeerFolder.open(path)
    with lock_folder(path):
        folder.keys()
        for address in filter(None, (folder.config.listen, metrics)):
            check_port(address)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # nothing is held yet
        log_as(folder.config.name, log_format, folder.config.run_number)
        status = _serve_the_run(folder, metrics)
    sys.stdout.flush()
    if status is None:
        # A fresh process has none of the last task's modules, memory or threads, and may fork.
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        os.execv(sys.executable, [sys.executable, *sys.argv])
    os._exit(status)  # a normal exit would wait for a training thread that may hang


def _serve_the_run(folder: PeerFolder, metrics: str | None) -> int | None:
    """The exit status, or None to start anew."""
    part: Part | str = ""
    if folder.is_member and folder.config.run_number == 1:
        part = _daemon(folder)  # whoever sets up the host is told of a mistake at once
    elif folder.is_member:
        try:
            part = load_attended(folder, partial(_daemon, folder))
        except OutlivedError:
            return None
        loaded, folder = folder, PeerFolder.open(folder.path)
        if loaded.config.run != folder.config.run or not folder.is_member:
            return None
    return asyncio.new_event_loop().run_until_complete(_run(folder, part, metrics))


def _daemon(folder: PeerFolder) -> Part:
    from peer.daemon import Daemon
    from peer.learning.memory import release_working_memory

    learner = load_learner(folder)
    learner.data.keep_only(folder.shard)
    release_working_memory()
    learner.data.start_workers()
    return partial(Daemon, learner=learner)


async def _run(folder: PeerFolder, part: Part | str, metrics: str | None) -> int | None:
    """Without a part, why the task has failed to load; or nothing, for a removed peer."""
    from peer.host import REMOVED, Host, failed

    host = Host(folder, (failed(part) if part else REMOVED) if isinstance(part, str) else part)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, host.leave)
    if metrics:
        from peer.prometheus import serve_metrics

        serve_metrics(metrics, host.status, host.history)
    try:
        return None if await host.run() else 0
    except UserError:
        raise
    except Exception:
        _log.exception("the daemon ends on an internal error")
        return 1


def check_port(listen: str) -> None:
    """gRPC would not say why it cannot listen, and only after the data has loaded."""
    host, port = host_and_port(listen)
    try:
        family = socket.AF_INET6 if ":" in host and host != "::" else socket.AF_INET
        socket.create_server(("" if host == "::" else host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UserError(f"Cannot listen on {listen}: {cause}.") from None
