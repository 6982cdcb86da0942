import asyncio
import threading

import pytest

from peer.learning.learner import Trained, VisitError
from peer.visits import VisitRunner

DONE = Trained(b"weights", b"state", b"grain", 1.0, 0.5)


async def test_a_hung_visit_fails_and_the_peer_recovers_when_it_ends():
    unstuck = threading.Event()
    runner = VisitRunner(lambda visit, progress: unstuck.wait() and DONE, hang_s=0.1)
    try:
        with pytest.raises(VisitError, match="no update has ended"):
            await runner.run(None)
        with pytest.raises(VisitError, match="still hangs"):
            await runner.run(None)
    finally:
        unstuck.set()
    await asyncio.wrap_future(runner._hung)
    assert await runner.run(None) == DONE


async def test_a_peer_with_slow_updates_gets_twenty_times_its_slowest():
    def train(visit, progress):
        for update_s in (0.2, 1.0):
            threading.Event().wait(update_s)
            progress()
        return DONE

    assert await VisitRunner(train, hang_s=0.7).run(None) == DONE


async def test_a_cancelled_visit_stops_at_its_next_update():
    began = threading.Event()

    def train(endless, progress):
        began.set()
        while endless:
            progress()
        return DONE

    runner = VisitRunner(train)
    endless = asyncio.create_task(runner.run(True))
    await asyncio.to_thread(began.wait)
    endless.cancel()
    assert await asyncio.wait_for(runner.run(False), 10) == DONE
