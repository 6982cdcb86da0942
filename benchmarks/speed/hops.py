"""A hop between two daemons, from the end of one visit to the end of the next, beside bare gRPC."""

import asyncio
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.fleet import Fleet
from benchmarks.speed import bare_grpc
from benchmarks.speed.nudging_peer import PAUSE_FILE
from benchmarks.speed.rows import TASKS, Row, duration, in_turns
from benchmarks.tasks import sized

# Megabytes, then hops in each round, and rounds.
_SIZES = {1: (400, 2), 45: (20, 1), 500: (5, 1)}
_WARM_UP_HOPS = 4
_SAMPLE_S = 0.002


def rows() -> Iterator[Row]:
    for size_mb, (hops, rounds) in _SIZES.items():
        os.environ[sized.SIZE_VARIABLE] = str(size_mb)
        state = sized.model().state_dict()
        model_bytes = sum(tensor.nbytes for tensor in state.values())
        extra_bytes: dict[str, int] = {}
        floor_s, *ours_s = in_turns(
            rounds,
            partial(bare_grpc.hop_s, state, hops),
            *(partial(_hop_s, codec, hops, extra_bytes) for codec in ("none", "delta")),
        )
        for codec, time_s in zip(extra_bytes, ours_s, strict=True):
            outcome = f"{time_s / floor_s:.2f} times its time"
            if size_mb > 1:
                outcome += f"; {extra_bytes[codec] / model_bytes:.2f} models of extra memory"
            what = f"A hop of {size_mb} MB, {'exact' if codec == 'none' else '`delta`'}"
            yield Row(what, duration(time_s), "bare gRPC", duration(floor_s), outcome)


def _hop_s(codec: str, hops: int, extra_bytes: dict[str, int]) -> float:
    settings = {"task": str(TASKS / "sized.py"), "codec": codec, "local_steps": 1, "threads": 1}
    with (
        tempfile.TemporaryDirectory() as root,
        Fleet(Path(root, "net"), 2, updates=10**9, **settings) as fleet,
    ):
        fleet.command = [sys.executable, "-m", "benchmarks.speed.nudging_peer"]
        fleet.start()
        asyncio.run(_until_visits(fleet, _WARM_UP_HOPS + hops + 1))
        ends_s = [visit.ended_s for visit in fleet.visits()[_WARM_UP_HOPS:]]
        extra_bytes[codec] = asyncio.run(_swing_bytes(fleet))
    # Over ten hops where there are enough, since the log counts in milliseconds.
    span = max(1, len(ends_s) // 40)
    return statistics.median((b - a) / span for a, b in itertools.pairwise(ends_s[::span]))


async def _until_visits(fleet: Fleet, count: int) -> None:
    while len(fleet.visits()) < count:
        if any(process.poll() is not None for process in fleet.processes.values()):
            raise RuntimeError(fleet.log(0) + fleet.log(1))
        await asyncio.sleep(0.5)


async def _swing_bytes(fleet: Fleet) -> int:
    """From a peer's least memory to its most, as it takes the model and hands it on."""
    fleet.switch(PAUSE_FILE)
    await _until_visits(fleet, len(fleet.visits()) + 1)
    process, sizes = psutil.Process(fleet.processes[0].pid), []
    lap = asyncio.create_task(_until_visits(fleet, len(fleet.visits()) + 3))
    while not lap.done():
        sizes.append(process.memory_info().rss)
        await asyncio.sleep(_SAMPLE_S)
    await lap
    return int(max(sizes) - min(sizes))
