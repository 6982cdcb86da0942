"""The one channel from a run's peers to the command that started them.

Each peer appends lines to one file, so the record outlives any crash and carries over to a
resumed run. metrics.jsonl and the progress display are made from it.
"""

import contextlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peer.learning.learner import Learner, Progress, Trained, VisitError
from peer.protocol.events import Visit

Record = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._reader = path.open("rb")
        self._partial = b""
        self._file.write(b"\n")  # ends a line that a crash left torn
        self._zero_s = time.monotonic()

    def continue_from(self, seconds: float) -> None:
        """Sets the clock, which forked processes share."""
        self._zero_s = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._zero_s, 3)

    def write(self, kind: str, **fields: object) -> None:
        line = json.dumps({"kind": kind, "seconds": self.seconds, **fields})
        self._file.write(line.encode() + b"\n")

    def read_new(self) -> list[Record]:
        *lines, self._partial = (self._partial + self._reader.read()).split(b"\n")
        records = []
        for line in lines:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        return records


def finite_or_none(figures: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def evaluation_fields(figures: dict[str, float]) -> dict[str, float | None]:
    return {f"test_{name}": value for name, value in finite_or_none(figures).items()}


def recorded_visit(
    learner: Learner, journal: Journal, peer: int, name: str, visit: Visit, progress: Progress
) -> Trained:
    """The holder tests the model too: another process would fight it for the cores."""
    journey, settings = visit.copy.journey, learner.settings
    before, after = journey.stamp.updates, journey.stamp.updates + visit.steps

    def counted() -> None:
        journal.write("update")
        progress()

    trained = learner.visit(peer, visit, counted)
    where = {"updates": after, "hops": journey.hops, "bytes_sent": journey.bytes_sent}
    marks = [updates * settings.evaluations // settings.updates for updates in (before, after)]
    due = marks[0] < marks[1] and after < settings.updates
    figures = {}
    with contextlib.suppress(VisitError):  # the training is sound; the last test will report it
        figures = learner.evaluate(trained.weights, progress, exact=False) if due else {}
    loss = finite_or_none({"train_loss": trained.loss})
    journal.write("visit", peer=name, turn=journey.turn, **where, **loss)
    if figures:
        journal.write("evaluation", **where, **evaluation_fields(figures))
    if learner.path and journey.visits[peer] == 0:
        journal.write("precision", precision=str(learner.path.precision).removeprefix("torch."))
    return trained


@dataclass
class Tally:
    """What the journal has said so far."""

    seconds: float = 0.0
    updates_computed: int = 0
    final_bytes_sent: int = 0
    precision: str | None = None
    visit: Record = field(default_factory=dict)
    evaluation: Record = field(default_factory=dict)
    statuses: dict[str, Record] = field(default_factory=dict)

    def add(self, record: Record) -> None:
        self.seconds = max(self.seconds, record["seconds"])
        match record["kind"]:
            case "update":
                self.updates_computed += 1
            case "visit":
                self.visit = record
            case "evaluation":
                self.evaluation = record
            case "precision":
                self.precision = record["precision"]
            case "final_sent":
                self.final_bytes_sent += record["size_bytes"]
            case "status":
                self.statuses[record["peer"]] = record


Display = Callable[[Tally], None]
