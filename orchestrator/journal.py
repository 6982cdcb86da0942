"""The one channel from a run's peers to the command that started them.

Each peer appends lines to one file, so the record outlives any crash and carries over to a
resumed run. metrics.jsonl and the progress display are made from it.
"""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from peer.history import Record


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


@dataclass
class Tally:
    """What the journal has said so far."""

    seconds: float = 0.0
    updates_computed: int = 0
    final_bytes_sent: int = 0
    path: Record = field(default_factory=dict)
    traceback: Record = field(default_factory=dict)  # the first through the task's code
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
            case "traceback":
                self.traceback = self.traceback or record
            case "path":
                self.path = {key: record[key] for key in ("precision", "layout", "threads")}
            case "final_sent":
                self.final_bytes_sent += record["size_bytes"]
            case "status":
                self.statuses[record["peer"]] = record


Display = Callable[[Tally], None]
