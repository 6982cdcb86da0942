"""An update of Algorithm 3 through real daemons, hops included, beside plain PyTorch."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.speed.rows import TASKS, Row, duration, in_turns, update_s
from peer.catalog import PAPERS

_ROUNDS = {"cpu": 2, "cuda": 1}
_LENGTHENING = {"cpu": 1, "cuda": 8}


def resnet(cifar: Path, device: str, precision: str) -> list[Row]:
    settings = {"precision": precision, "peers": 20, "data": cifar / "cifar10"}
    return [_compared(f"ResNet-20, `{precision}`", "cifar10", 128, 250, device, **settings)]


def other_models(device: str) -> list[Row]:
    return [
        _compared("MobileNetV2", str(TASKS / "mobilenet.py"), 24, 60, device),
        _compared("a transformer", str(TASKS / "transformer.py"), 48, 150, device),
    ]


def _compared(
    model: str, task: str, batch_size: int, updates: int, device: str, **settings: object
) -> Row:
    plain = [sys.executable, "-m", "benchmarks.speed.plain_pytorch", task, str(batch_size), device]
    settings |= {"task": task, "batch_size": batch_size, "algorithm": PAPERS, "device": device}
    plain_s, time_s = in_turns(
        _ROUNDS[device],
        lambda: float(subprocess.check_output(plain)),
        partial(update_s, "run", updates=updates * _LENGTHENING[device], **settings),
    )
    what, outcome = (
        f"An update: {model}, batch {batch_size}",
        f"{plain_s / time_s:.2f} times as fast",
    )
    return Row(what, duration(time_s), "plain PyTorch", duration(plain_s), outcome)
