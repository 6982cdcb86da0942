"""Runs visits on a thread of their own, and gives up on one that hangs."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from peer.learning.learner import VisitError
from peer.learning.memory import leave_gpu_to_others, release_working_memory
from peer.learning.trainer import Progress, Trained
from peer.protocol.events import Visit

Trainer = Callable[[Visit, Progress], Trained]
HANG_S = 600.0
_HANG_IN_SLOWEST_UPDATES = 20
_IDLE_AFTER_S = 10.0  # a walk that soon comes back need not wait for fresh pages


class _Abandoned(BaseException):
    """Unwinds a visit that nobody waits for, past any handler in the task's code."""


class VisitRunner:
    def __init__(self, train: Trainer, hang_s: float = HANG_S) -> None:
        self._train, self._hang_s = train, hang_s
        self._thread = ThreadPoolExecutor(1, "training")
        self._slowest_update_s = 0.0
        self._hung: Future[Any] | None = None
        self._update_s: float | None = None  # in the last visit
        self._ahead: tuple[Visit, asyncio.Task[Trained]] | None = None
        self._release: asyncio.TimerHandle | None = None

    def expected_s(self, visit: Visit) -> float:
        return visit.steps * (self._update_s or 0)

    def run_ahead(self, visit: Visit) -> None:
        """Begins a visit that is likely to be asked for.

        Never this process's first: should that one kill it, the model has to be on its disk.
        """
        if self._update_s is not None:
            self._ahead = (visit, asyncio.create_task(self._run(visit)))

    def abandon_ahead(self) -> None:
        if self._ahead is not None:
            (_, task), self._ahead = self._ahead, None
            task.add_done_callback(lambda unwanted: unwanted.cancelled() or unwanted.exception())
            task.cancel()

    def run(self, visit: Visit) -> asyncio.Task[Trained]:
        """Raises `VisitError`. If cancelled, the training stops after its current update."""
        if self._ahead is not None and _are_same(self._ahead[0], visit):
            (_, task), self._ahead = self._ahead, None
            return task
        self.abandon_ahead()
        return asyncio.create_task(self._run(visit))

    async def _run(self, visit: Visit) -> Trained:
        began_s = time.monotonic()
        trained = await self.between_visits(lambda progress: self._train(visit, progress))
        self._update_s = (time.monotonic() - began_s) / visit.steps
        return trained

    async def between_visits[Result](self, job: Callable[[Progress], Result]) -> Result:
        """Whatever else touches the model. It is watched and cancelled as a visit is."""
        if self._hung is not None and not self._hung.done():
            raise VisitError("an earlier visit still hangs; restart this peer")
        if self._release is not None:
            self._release.cancel()
        abandoned, progress_s = threading.Event(), time.monotonic()

        def progress() -> None:
            nonlocal progress_s
            if abandoned.is_set():
                raise _Abandoned
            self._slowest_update_s = max(self._slowest_update_s, time.monotonic() - progress_s)
            progress_s = time.monotonic()

        def train() -> Result | None:
            try:
                return None if abandoned.is_set() else job(progress)
            except _Abandoned:
                return None
            finally:
                leave_gpu_to_others()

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
            self._release = asyncio.get_running_loop().call_later(
                _IDLE_AFTER_S, self._thread.submit, release_working_memory
            )
            if not waiting.done():
                waiting.add_done_callback(lambda unwanted: unwanted.exception())
        result = waiting.result()
        assert result is not None
        return result


def _are_same(one: Visit, other: Visit) -> bool:
    same_start = one.copy.is_same(other.copy) and one.local_state is other.local_state
    return same_start and one.steps == other.steps
