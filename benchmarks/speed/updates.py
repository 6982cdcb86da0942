"""An update of Algorithm 3 through real daemons, hops included, beside plain PyTorch."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.rows import TASKS, Row, duration, in_turns, update_s
from peer.catalog import PAPERS

_ROUNDS = {"cpu": 2, "cuda": 1}
_LENGTHENING = {"cpu": 1, "cuda": 8}


def rows(cifar: Path, device: str) -> Iterator[Row]:
    compared = partial(_compared, device=device)
    yield from compared(
        "ResNet-20", "cifar10", 128, 250, ("auto", "float32"), peers=20, data=cifar / "cifar10"
    )
    yield from compared("MobileNetV2", str(TASKS / "mobilenet.py"), 24, 60, ("auto",))
    yield from compared("A transformer", str(TASKS / "transformer.py"), 48, 150, ("auto",))


def _compared(
    model: str,
    task: str,
    batch_size: int,
    updates: int,
    precisions: tuple[str, ...],
    device: str,
    **settings: object,
) -> Iterator[Row]:
    plain = [sys.executable, "-m", "benchmarks.speed.plain_pytorch", task, str(batch_size), device]
    settings |= {"task": task, "batch_size": batch_size, "algorithm": PAPERS, "device": device}
    settings["updates"] = updates * _LENGTHENING[device]
    plain_s, *ours_s = in_turns(
        _ROUNDS[device],
        lambda: float(subprocess.check_output(plain)),
        *(partial(update_s, "run", precision=precision, **settings) for precision in precisions),
    )
    for precision, time_s in zip(precisions, ours_s, strict=True):
        what = f"An update: {model}, batch {batch_size}, `{precision}`"
        outcome = f"{plain_s / time_s:.2f} times as fast"
        yield Row(what, duration(time_s), "plain PyTorch", duration(plain_s), outcome)
