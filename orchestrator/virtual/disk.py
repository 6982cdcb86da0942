"""A disk in memory that drops what was not synced."""

import errno
import os
import random
from collections.abc import Iterable
from dataclasses import dataclass

from peer.protocol.values import Buffer


class PowerCutError(Exception):
    pass


@dataclass
class _File:
    content: Buffer
    synced: bool = False


class VirtualDisk:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._synced_names: dict[str, _File] = {}
        self.full = False
        self.operations_until_cut: int | None = None

    def names(self) -> list[str]:
        return list(self._files)

    def read(self, name: str) -> bytes | None:
        return bytes(self._files[name].content) if name in self._files else None

    def read_into(self, name: str, buffer: memoryview) -> int:
        content = memoryview(self._files[name].content)[: len(buffer)]
        buffer[: len(content)] = content
        return len(content)

    def write(self, name: str, parts: Iterable[Buffer]) -> None:
        self._operate()
        if self.full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        parts = list(parts)  # both ends of a link can share one reference
        self._files[name] = _File(parts[0] if len(parts) == 1 else b"".join(parts))

    def sync(self, name: str) -> None:
        self._operate()
        self._files[name].synced = True

    def rename(self, old: str, new: str) -> None:
        self._operate()
        self._files[new] = self._files.pop(old)

    def remove(self, name: str) -> None:
        self._operate()
        self._files.pop(name, None)

    def sync_folder(self) -> None:
        self._operate()
        self._synced_names = dict(self._files)

    def lose_power(self, chance: random.Random) -> None:
        """The folder may or may not have reached the disk; a file that was not synced is cut."""
        if chance.random() < 0.5:
            self._files = dict(self._synced_names)
        for file in self._files.values():
            if not file.synced:
                file.content, file.synced = (
                    file.content[: chance.randrange(len(file.content))],
                    True,
                )
        self._synced_names = dict(self._files)
        self.operations_until_cut = None

    def worst_case(self) -> VirtualDisk:
        """What a power cut at this instant is certain to leave."""
        disk = VirtualDisk()
        disk._files = {name: file for name, file in self._synced_names.items() if file.synced}
        return disk

    def _operate(self) -> None:
        if self.operations_until_cut == 0:
            raise PowerCutError
        if self.operations_until_cut is not None:
            self.operations_until_cut -= 1
