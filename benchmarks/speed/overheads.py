"""Start-up, an idle peer's memory, and the cost of many peers in `simulate`."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.fleet import RWPEER, Fleet
from benchmarks.speed.rows import Row, duration, in_turns, update_s

_IDLE_S = 12
_IMPORTER = [sys.executable, "-c", "import grpc, torch; print(flush=True); input()"]


def start_up() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root, Fleet(Path(root, "net"), 20) as fleet:
        fleet.start(0)
        asyncio.run(fleet.until(0, bool))
        commands = {"status": ["status", str(fleet.folders[0].path)], "--help": ["--help"]}
        torch_s, *ours_s = in_turns(
            7,
            partial(_command_s, sys.executable, "-c", "import torch"),
            *(partial(_command_s, RWPEER, *arguments) for arguments in commands.values()),
        )
    for name, time_s in zip(commands, ours_s, strict=True):
        outcome = f"{time_s / torch_s:.2f} times its time"
        yield Row(
            f"`rwpeer {name}`", duration(time_s), "importing torch", duration(torch_s), outcome
        )


def _command_s(*command: str | Path) -> float:
    began_s = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began_s


def idle_memory(cifar: Path) -> Iterator[Row]:
    with psutil.Popen(_IMPORTER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as importer:
        importer.stdout.readline()
        floor_mib = importer.memory_info().rss / 2**20
        importer.communicate(b"\n")
    for peers, holding in ((20, "a twentieth"), (1, "all")):
        mib = asyncio.run(_idle_bytes(cifar, peers)) / 2**20
        what = f"An idle peer's memory: ResNet-20, with {holding} of CIFAR-10"
        rival, outcome = "importing torch and grpc", f"{mib - floor_mib:.0f} MiB more"
        yield Row(what, f"{mib:.0f} MiB", rival, f"{floor_mib:.0f} MiB", outcome)


async def _idle_bytes(cifar: Path, peers: int) -> int:
    """Of `rwpeer serve`, after visits, hops to a neighbour, and testing the final model."""
    settings = {"task": "cifar10", "data": str(cifar / "cifar10"), "updates": 40, "local_steps": 10}
    with (
        tempfile.TemporaryDirectory() as root,
        Fleet(Path(root, "net"), peers, quorum=0, start_timeout_s=20, **settings) as fleet,
    ):
        fleet.start(*range(min(2, peers)))
        await fleet.until(0, lambda s: len(s["metrics"]["peers"]) == len(fleet.processes), 600)
        await asyncio.sleep(_IDLE_S)
        return max(psutil.Process(p.pid).memory_info().rss for p in fleet.processes.values())


def many_peers() -> Iterator[Row]:
    """With the same batches and visits: 1,000 peers hold 60 images each."""
    settings = {"task": "fashion-mnist", "batch_size": 32, "local_steps": 5, "updates": 5000}
    few_s, many_s = in_turns(
        2, *(partial(update_s, "simulate", peers=peers, **settings) for peers in (20, 1000))
    )
    what, outcome = "An update in `simulate`, 1,000 peers", f"{many_s / few_s:.2f} times its time"
    yield Row(what, duration(many_s), "20 peers", duration(few_s), outcome)
