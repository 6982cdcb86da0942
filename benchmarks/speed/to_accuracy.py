"""Time and bytes to 80% on CIFAR-10 with 20 peers, beside FedAvg in Flower.

Both schedules end at 0, so each side's run is lengthened until it ends above the mark. The time is
that of the training alone, without loading or testing.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.speed.rows import Row, duration, trained

FLOWER = "flwr==1.42.0"
_MARK = 0.8
_FIRST_UPDATES, _FIRST_ROUNDS, _LENGTHENING = 720, 54, 1.1


def rows(cifar: Path, work: Path) -> Iterator[Row]:
    data, packages = cifar / "cifar10", work / FLOWER
    if not packages.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(packages)]
        subprocess.run([*install, FLOWER], check=True)

    def walk(updates: int) -> dict[str, Any]:
        records = trained(
            "run", task="cifar10", data=data, peers=20, updates=updates, evaluations=1
        )
        return records[-1] | {"seconds": records[-2]["seconds"]}

    def fedavg(rounds: int) -> Any:
        command = [sys.executable, "-m", "benchmarks.speed.flower_fedavg", str(data), str(rounds)]
        environment = os.environ | {"PYTHONPATH": str(packages), "FLWR_TELEMETRY_ENABLED": "0"}
        return json.loads(subprocess.check_output(command, env=environment))

    ours, theirs = _long_enough(walk, _FIRST_UPDATES), _long_enough(fedavg, _FIRST_ROUNDS)
    times, sizes = (theirs[key] / ours[key] for key in ("seconds", "bytes_sent"))
    outcome = f"1/{times:.1f} of its time, 1/{sizes:.0f} of its bytes"
    rival = f"FedAvg in Flower {FLOWER.partition('==')[2]}"
    yield Row("To 80% on CIFAR-10", _told(ours, "updates"), rival, _told(theirs, "rounds"), outcome)


def _long_enough(train: Callable[[int], dict[str, Any]], length: int) -> dict[str, Any]:
    while (figures := train(length))["test_accuracy"] < _MARK:
        length = round(length * _LENGTHENING)
    return figures | {"length": length}


def _told(figures: dict[str, Any], unit: str) -> str:
    cost = f"{duration(figures['seconds'])}, {figures['bytes_sent'] / 1e6:.3g} MB"
    return f"{cost} ({figures['test_accuracy']:.1%} in {figures['length']} {unit})"
