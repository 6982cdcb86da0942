"""A daemon's log on standard error: lines for people, or one JSON object each."""

import faulthandler
import json
import logging
import math
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
_USUAL = vars(logging.makeLogRecord({})).keys() | {"message", "asctime"}


class _Json(logging.Formatter):
    def __init__(self, peer: str, run: int) -> None:
        super().__init__()
        self._origin = {"peer": peer, "run": run}

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            **self._origin,
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        extra = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in vars(record).items()
            if key not in _USUAL
        }
        return json.dumps(fields | extra, default=str)


def log_as(name: str, log_format: LogFormat = "text", run: int = 1) -> None:
    faulthandler.enable()  # a crash in a library would otherwise leave no trace
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", force=True)
    if log_format == "json":
        logging.root.handlers[0].setFormatter(_Json(name, run))
        logging.captureWarnings(True)
    logging.getLogger("peer").setLevel(logging.INFO)
