"""A run's curves as TensorBoard's event files."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from peer.errors import needing_extra
from peer.history import Record


class Curves:
    def __init__(self, folder: Path) -> None:
        """Writes nothing yet. TensorBoard's own writer starts a thread, and `run` forks."""
        with needing_extra("tensorboard", "--tensorboard"):
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        self._event, self._writer = Event, RecordWriter
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._steps: dict[str, int] = {}

    def add(self, records: Iterable[Record]) -> None:
        """A point before the last is left out: TensorBoard would drop all those after it."""
        events = []
        for record in records:
            for tag, value in _scalars(record).items():
                if value is not None and (step := record["updates"]) > self._steps.get(tag, 0):
                    self._steps[tag] = step
                    summary = {"value": [{"tag": tag, "simple_value": value}]}
                    events.append(self._event(wall_time=time.time(), step=step, summary=summary))
        if events:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as file:
                for event in events:
                    self._writer(file).write(event.SerializeToString())


def _scalars(record: Record) -> dict[str, float | None]:
    if record["kind"] == "visit":
        return {"train/loss": record["train_loss"], "sent/megabytes": record["bytes_sent"] / 1e6}
    figures = (key for key in record if key.startswith(("test_", "train_")))
    return {key.replace("_", "/", 1): record[key] for key in figures}
