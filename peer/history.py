"""What this process has done lately, for those who watch the run. It is kept in memory alone."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from typing import Any

Record = dict[str, Any]
MAX_RECORDS = 2048
_KEPT = ("arrival", "visit", "evaluation", "final_sent")


class History:
    def __init__(self) -> None:
        self.life, self.count = secrets.randbits(64), 0
        self.latest: dict[str, Record] = {}  # of each kind
        self._records: deque[tuple[float, Record]] = deque(maxlen=MAX_RECORDS)
        self._loop, self._grown = asyncio.get_running_loop(), asyncio.Event()

    def write(self, kind: str, **fields: object) -> None:
        """From any thread."""
        if kind in _KEPT:
            self._loop.call_soon_threadsafe(self._add, {"kind": kind, **fields})

    async def after(self, count: int, patience_s: float) -> list[Record]:
        """Those beyond the first `count`, as far as they are still there."""
        if count >= self.count:
            self._grown.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._grown.wait(), patience_s)
        fresh = list(self._records)[max(0, count - self.count + len(self._records)) :]
        return [record | {"age_s": round(time.monotonic() - at_s, 3)} for at_s, record in fresh]

    def _add(self, record: Record) -> None:
        self._records.append((time.monotonic(), record))
        self.latest[record["kind"]] = record
        self.count += 1
        self._grown.set()
