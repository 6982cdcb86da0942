"""Loads a run's task while a second process answers for the peer.

Nobody is at the host when the operator starts a run. So whether loading fails, hangs or kills the
process, the next charter has to find a listener. This process cannot be it: it may still fork.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from peer.errors import UserError
from peer.folder import PeerFolder

_ATTEMPTS_FILE, _MAX_ATTEMPTS = ".loading", 3
_YIELD_S = 10
_log = logging.getLogger(__name__)


class OutlivedError(BaseException):
    """The operator has started another run meanwhile. It passes any handler in the task's code."""


def load_attended[Loaded](folder: PeerFolder, load: Callable[[], Loaded]) -> Loaded | str:
    """Or why it failed. Raises `OutlivedError`."""
    attempts = folder.path / _ATTEMPTS_FILE
    try:
        earlier = attempts.read_text().count(folder.config.run) if attempts.exists() else 0
        if earlier >= _MAX_ATTEMPTS:
            return "loading it ends the process (out of memory?)"
        attempts.write_text(folder.config.run * (earlier + 1))
        with _stand_in(folder):
            return load()
    except (Exception, SystemExit) as error:
        _log.error("the run cannot be loaded: %s", error, exc_info=not isinstance(error, UserError))
        return str(error).partition("\n")[0] or repr(error)
    finally:
        attempts.unlink(missing_ok=True)


@contextmanager
def _stand_in(folder: PeerFolder) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise OutlivedError

    signal.signal(signal.SIGUSR1, give_up)
    process = multiprocessing.get_context("fork").Process(target=_answer, args=(folder,))
    process.start()
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        process.kill()
        process.join()


def _answer(folder: PeerFolder) -> None:
    from peer.host import LOADING, Host

    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None

    async def answer() -> None:
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 0)
        await Host(folder, LOADING).run()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    asyncio.new_event_loop().run_until_complete(answer())
    os.kill(parent.pid, signal.SIGUSR1)
    time.sleep(_YIELD_S)
    if parent.is_alive():  # stuck outside Python; whatever supervises it starts it anew
        os.kill(parent.pid, signal.SIGKILL)
    os._exit(0)
