"""A peer's durable state: two files, each replaced whole. The newer of them is the peer's copy.

`arrival` holds the model as it came. `visit` holds it as this peer's last visit left it, together
with the optimizer state, so that the two cannot part. docs/files.md gives the format.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from peer.checksum import CHECKSUM_BYTES, checksum
from peer.disk import Disk, replace_durably
from peer.errors import UserError
from peer.protocol.events import Store
from peer.protocol.values import Buffer, Copy, Journey, Stamp

STATE_FORMAT = 1
_ARRIVAL, _VISIT, _FROZEN = "arrival", "visit", "frozen"


class Saved(NamedTuple):
    copy: Copy | None
    local_state: bytes
    layout: bytes  # names, types and shapes of the weights, for use without the task
    damaged: list[str]


class Frozen(NamedTuple):
    """The parameters that are not trained, and so never travel."""

    layout: bytes
    weights: Buffer


class _DamagedError(Exception):
    pass


class StateStore:
    def __init__(self, disk: Disk, run: str | None) -> None:
        """Without `run`, it reads that of any."""
        self._disk = disk
        self._run = run
        self._frozen_kept: set[str] = set()

    def commit(self, store: Store, layout: bytes) -> None:
        copy, journey = store.copy, store.copy.journey
        self._write(
            _ARRIVAL if store.local_state is None else _VISIT,
            [layout, copy.weights, store.local_state or b"", copy.grain, copy.schema],
            journey=journey._asdict() | {"stamp": journey.stamp._asdict()},
        )

    def load(self) -> Saved:
        """Reads only, so it is safe beside a running daemon."""
        found, damaged = [], []
        for name in (_ARRIVAL, _VISIT):
            try:
                header, (layout, weights, local_state, grain, schema) = self._read(name)
            except FileNotFoundError:
                continue
            except _DamagedError:
                damaged.append(name)
                continue
            copy = Copy(_journey(header["journey"]), weights, grain, schema)
            found.append((copy, local_state, layout))
        if not found:
            return Saved(None, b"", b"", damaged)
        newest, _, layout = max(found, key=lambda each: each[0].journey.stamp)
        last, local_state, _ = found[-1]
        return Saved(newest, local_state if last.schema == newest.schema else b"", layout, damaged)

    def keep_frozen(self, frozen_checksum: str, frozen: Callable[[], Frozen]) -> None:
        """So that an export needs no task."""
        if frozen_checksum and frozen_checksum not in self._frozen_kept:
            if self.load_frozen(frozen_checksum) is None:
                self._write(f"{_FROZEN}-{frozen_checksum}", frozen())
            self._frozen_kept.add(frozen_checksum)

    def load_frozen(self, frozen_checksum: str) -> Frozen | None:
        try:
            return Frozen(*self._read(f"{_FROZEN}-{frozen_checksum}")[1])
        except FileNotFoundError, _DamagedError:
            return None

    def set_aside(self, name: str) -> None:
        """Keeps a damaged file from being overwritten."""
        self._disk.rename(name, f"{name}.damaged")

    def _write(self, name: str, sections: Sequence[Buffer], **about: object) -> None:
        sizes = [len(section) for section in sections]
        header = {"format": STATE_FORMAT, "run": self._run, **about, "section_bytes": sizes}
        parts = [json.dumps(header).encode() + b"\n", *sections]
        replace_durably(self._disk, name, [*parts, checksum(*parts)])

    def _read(self, name: str) -> tuple[dict[str, Any], list[bytes]]:
        if (content := self._disk.read(name)) is None:
            raise FileNotFoundError
        if checksum(memoryview(content)[:-CHECKSUM_BYTES]) != content[-CHECKSUM_BYTES:]:
            raise _DamagedError
        offset = content.index(b"\n") + 1
        header = json.loads(content[:offset])
        if header["format"] != STATE_FORMAT:
            raise UserError(
                f"{self._disk} is in format {header['format']}, and this rwpeer reads format "
                f"{STATE_FORMAT}. Upgrade rwpeer."
            )
        if self._run not in (None, header["run"]):
            raise UserError(f"{self._disk} holds the state of a different run. Move it away.")
        sections = []
        for size_bytes in header["section_bytes"]:
            sections.append(content[offset : offset + size_bytes])
            offset += size_bytes
        return header, sections


def _journey(fields: dict[str, Any]) -> Journey:
    fields.update({key: tuple(fields[key]) for key in ("visits", "skips")})
    fields.update(stamp=Stamp(**fields["stamp"]))
    return Journey(**fields)
