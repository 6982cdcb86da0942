import asyncio
import threading

import pytest

from peer.learning.learner import VisitError
from peer.learning.trainer import Trained
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from peer.visits import VisitRunner

VISIT = Visit(0, Copy(Journey.start(2), b"weights"), b"", 5)
DONE = Trained(b"weights", b"state", b"grain", 1.0, 0.5)


async def test_a_hung_visit_fails_and_the_peer_recovers_when_it_ends():
    unstuck = threading.Event()
    runner = VisitRunner(lambda visit, progress: unstuck.wait() and DONE, hang_s=0.1)
    try:
        with pytest.raises(VisitError, match="no update has ended"):
            await runner.run(VISIT)
        with pytest.raises(VisitError, match="still hangs"):
            await runner.run(VISIT)
    finally:
        unstuck.set()
    await asyncio.wrap_future(runner._hung)
    assert await runner.run(VISIT) == DONE


async def test_a_peer_with_slow_updates_gets_twenty_times_its_slowest():
    def train(visit, progress):
        for update_s in (0.2, 1.0):
            threading.Event().wait(update_s)
            progress()
        return DONE

    assert await VisitRunner(train, hang_s=0.7).run(VISIT) == DONE


async def test_a_cancelled_visit_stops_at_its_next_update():
    began = threading.Event()

    def train(visit, progress):
        began.set()
        while visit.ticket == 1:
            progress()
        return DONE

    runner = VisitRunner(train)
    endless = runner.run(VISIT._replace(ticket=1))
    await asyncio.to_thread(began.wait)
    endless.cancel()
    assert await asyncio.wait_for(runner.run(VISIT), 10) == DONE


async def test_a_visit_that_was_begun_ahead_is_used_only_if_it_is_the_one_asked_for():
    begun = []
    runner = VisitRunner(lambda visit, progress: begun.append(visit.ticket) or DONE)
    runner.run_ahead(VISIT._replace(ticket=-1))  # not as the first
    await runner.run(VISIT._replace(ticket=1))
    runner.run_ahead(VISIT._replace(ticket=2))
    await runner.run(VISIT._replace(ticket=-1))
    runner.run_ahead(VISIT._replace(ticket=-1))
    await runner.run(VISIT._replace(ticket=3, local_state=b"newer"))
    assert begun == [1, 2, 3]
