"""A peer's durable state: two files, each replaced whole. The newer of them is the peer's copy.

`arrival` holds the model as it came. `visit` holds it as this peer's last visit left it, together
with the optimizer state, so that the two cannot part. docs/files.md gives the format.
"""

import json
from typing import NamedTuple

from peer.checksum import CHECKSUM_BYTES, checksum
from peer.disk import Disk, replace_durably
from peer.errors import UserError
from peer.protocol.events import Store
from peer.protocol.values import Copy, Journey, Stamp

STATE_FORMAT = 1
_ARRIVAL, _VISIT = "arrival", "visit"


class Saved(NamedTuple):
    copy: Copy | None
    local_state: bytes
    layout: bytes  # names, types and shapes of the weights, for use without the task
    damaged: list[str]


class StateStore:
    def __init__(self, disk: Disk, run: str) -> None:
        self._disk = disk
        self._run = run

    def commit(self, store: Store, layout: bytes) -> None:
        sections = [layout, store.copy.weights, store.local_state or b"", store.copy.grain]
        journey = store.copy.journey
        header = {
            "format": STATE_FORMAT,
            "run": self._run,
            "journey": journey._asdict() | {"stamp": journey.stamp._asdict()},
            "section_bytes": [len(section) for section in sections],
        }
        parts = [json.dumps(header).encode() + b"\n", *sections]
        name = _ARRIVAL if store.local_state is None else _VISIT
        replace_durably(self._disk, name, [*parts, checksum(*parts)])

    def load(self) -> Saved:
        """Reads only, so it is safe beside a running daemon."""
        copies, layout, local_state, damaged = [], b"", b"", []
        for name in (_ARRIVAL, _VISIT):
            content = self._disk.read(name)
            if content is None:
                continue
            body = memoryview(content)[:-CHECKSUM_BYTES]
            if checksum(body) != content[-CHECKSUM_BYTES:]:
                damaged.append(name)
                continue
            journey, (layout, weights, local_state, grain) = self._parse(content)
            copies.append(Copy(journey, weights, grain))
        newest = max(copies, key=lambda copy: copy.journey.stamp, default=None)
        return Saved(newest, local_state, layout, damaged)

    def set_aside(self, name: str) -> None:
        """Keeps a damaged file from being overwritten."""
        self._disk.rename(name, f"{name}.damaged")

    def _parse(self, content: bytes) -> tuple[Journey, list[bytes]]:
        offset = content.index(b"\n") + 1
        header = json.loads(content[:offset])
        if header["format"] != STATE_FORMAT:
            raise UserError(
                f"{self._disk} is in format {header['format']}, and this rwpeer reads format "
                f"{STATE_FORMAT}. Upgrade rwpeer."
            )
        if header["run"] != self._run:
            raise UserError(f"{self._disk} holds the state of a different run. Move it away.")
        sections = []
        for size_bytes in header["section_bytes"]:
            sections.append(content[offset : offset + size_bytes])
            offset += size_bytes
        fields = header["journey"]
        fields.update({key: tuple(fields[key]) for key in ("visits", "skips")})
        fields.update(stamp=Stamp(**fields["stamp"]))
        return Journey(**fields), sections
