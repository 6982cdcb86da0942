"""`rwpeer serve`: checks a peer's folder, then runs its daemon until a signal ends it."""

import asyncio
import faulthandler
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from filelock import FileLock, Timeout

from peer.errors import UserError
from peer.folder import PeerFolder

if TYPE_CHECKING:
    from peer.daemon import Daemon

LOCK_FILE = ".lock"


def lock_folder(folder: Path) -> FileLock:
    """Held until it is released or its process ends."""
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another rwpeer process is already using {folder}.") from None
    return lock


def log_as(name: str) -> None:
    faulthandler.enable()  # a crash in a library would otherwise leave no trace
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", force=True)
    logging.getLogger("peer").setLevel(logging.INFO)


def serve(path: Path) -> NoReturn:
    folder = PeerFolder.open(path)
    with lock_folder(path):
        folder.keys()
        check_port(folder.config.listen)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # nothing is held yet
        # Imported this late so that the mistakes above are reported at once.
        from peer.daemon import Daemon
        from peer.learning.learner import Learner
        from peer.learning.memory import release_working_memory, tune_allocator
        from peer.tasks.task import Task

        tune_allocator()
        log_as(folder.config.name)
        settings = folder.config.settings
        learner = Learner(Task(settings, path), settings, len(folder.graph))
        learner.data.keep_only(folder.me)
        release_working_memory()
        learner.data.start_workers()
        status = asyncio.new_event_loop().run_until_complete(_run(Daemon(folder, learner)))
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for a training thread that may hang


async def _run(daemon: "Daemon") -> int:
    await daemon.start()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, daemon.leave)
    try:
        await daemon.wait_until_ended()
    except Exception:
        logging.exception("the daemon ends on an internal error")
        return 1
    return 0


def check_port(listen: str) -> None:
    """gRPC would not say why it cannot listen, and only after the data has loaded."""
    host, _, port = listen.rpartition(":")
    host = "" if host == "[::]" else host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, int(port)), family=family).close()
    except (ValueError, OverflowError):
        raise UserError(f"listen = '{listen}' is not of the form host:port.") from None
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise UserError(f"Cannot listen on {listen}: {cause}.") from None
