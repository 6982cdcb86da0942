"""What every measurement gives."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.fleet import RWPEER
from orchestrator.run_folder import METRICS_FILE

TASKS = Path(__file__).parents[1] / "tasks"


class Row(NamedTuple):
    what: str
    ours: str
    rival: str
    theirs: str
    outcome: str


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each. Taking turns evens out the load that others put on the machine."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*results, strict=True)]


def duration(time_s: float) -> str:
    return f"{1000 * time_s:.3g} ms" if time_s < 1 else f"{time_s:.3g} s"


def flags(**settings: object) -> Sequence[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def trained(command: str, **settings: object) -> list[dict[str, Any]]:
    """The records of `rwpeer run` or `simulate`."""
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([RWPEER, command, *flags(**settings, out=out)], check=True, stdout=2)
        return [json.loads(line) for line in Path(out, METRICS_FILE).read_text().splitlines()]


def update_s(command: str, **settings: object) -> float:
    """With the hops, from the end of the first visit to that of the last."""
    first, *_, last = (
        r for r in trained(command, evaluations=1, **settings) if r["kind"] == "visit"
    )
    return float((last["seconds"] - first["seconds"]) / (last["updates"] - first["updates"]))
