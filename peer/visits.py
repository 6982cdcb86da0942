"""Runs visits on a thread of their own, and gives up on one that hangs."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from peer.learning.learner import Progress, Trained, VisitError
from peer.protocol.events import Visit

Trainer = Callable[[Visit, Progress], Trained]
HANG_S = 600.0
_HANG_IN_SLOWEST_UPDATES = 20


class _Abandoned(BaseException):
    """Unwinds a visit that nobody waits for, past any handler in the task's code."""


class VisitRunner:
    def __init__(self, train: Trainer, hang_s: float = HANG_S) -> None:
        self._train, self._hang_s = train, hang_s
        self._thread = ThreadPoolExecutor(1, "training")
        self._slowest_update_s = 0.0
        self._hung: Future[Trained | None] | None = None

    async def run(self, visit: Visit) -> Trained:
        """Raises `VisitError`. If cancelled, the training stops after its current update."""
        if self._hung is not None and not self._hung.done():
            raise VisitError("an earlier visit still hangs; restart this peer")
        abandoned, progress_s = threading.Event(), time.monotonic()

        def progress() -> None:
            nonlocal progress_s
            if abandoned.is_set():
                raise _Abandoned
            self._slowest_update_s = max(self._slowest_update_s, time.monotonic() - progress_s)
            progress_s = time.monotonic()

        def train() -> Trained | None:
            try:
                return None if abandoned.is_set() else self._train(visit, progress)
            except _Abandoned:
                return None

        work = self._thread.submit(train)
        waiting = asyncio.wrap_future(work)
        try:
            while not waiting.done():
                patience_s = max(self._hang_s, _HANG_IN_SLOWEST_UPDATES * self._slowest_update_s)
                if (left_s := progress_s + patience_s - time.monotonic()) <= 0:
                    self._hung = work
                    raise VisitError(f"the visit hangs: no update has ended for {patience_s:.0f} s")
                await asyncio.wait([waiting], timeout=left_s)
        finally:
            abandoned.set()
            if not waiting.done():
                waiting.add_done_callback(lambda unwanted: unwanted.exception())
        trained = waiting.result()
        assert trained is not None
        return trained
