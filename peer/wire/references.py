"""The models that have crossed a peer's links, as files beside its state.

They are a cache, and never synced. Whatever is rebuilt from one is checked by checksum, so a file
that is lost or torn costs bytes and nothing else.
"""

import contextlib
import re
from typing import NamedTuple

from peer.disk import Disk
from peer.protocol.values import Buffer

MAX_LINKS = 32
_NAME = re.compile(r"reference-(\d+)-(\d+)-([0-9a-f]{32})")


class Reference(NamedTuple):
    peer: int  # at the link's other end
    hop: int
    checksum: bytes

    @property
    def name(self) -> str:
        return f"reference-{self.peer}-{self.hop}-{self.checksum.hex()}"


class References:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def of_link(self, peer: int) -> list[Reference]:
        """The newest first."""
        return [reference for reference in self._all() if reference.peer == peer]

    def read_into(self, reference: Reference, buffer: memoryview) -> bool:
        """Whether it has filled the buffer."""
        with contextlib.suppress(OSError):
            return self._disk.read_into(reference.name, buffer) == len(buffer)
        return False

    def add(self, new: Reference, weights: Buffer, base_checksum: bytes) -> None:
        """The base stays until `settle`, since the other end may never get the new one."""
        with contextlib.suppress(OSError):
            held = self._all()
            links = list(dict.fromkeys([new.peer, *(each.peer for each in held)]))[:MAX_LINKS]
            base = next(
                (r for r in held if (r.peer, r.checksum) == (new.peer, base_checksum)), None
            )
            for each in held:
                if each.peer not in links or (each.peer == new.peer and each != base):
                    self._disk.remove(each.name)
            self._disk.write(new.name, [weights])

    def settle(self, shared: Reference) -> None:
        """Both ends have this one now."""
        with contextlib.suppress(OSError):
            for each in self.of_link(shared.peer):
                if each.hop < shared.hop:
                    self._disk.remove(each.name)

    def _all(self) -> list[Reference]:
        found = []
        with contextlib.suppress(OSError):
            for name in filter(None, map(_NAME.fullmatch, self._disk.names())):
                found.append(Reference(int(name[1]), int(name[2]), bytes.fromhex(name[3])))
        return sorted(found, key=lambda reference: (reference.hop, reference), reverse=True)
