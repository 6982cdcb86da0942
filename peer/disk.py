"""Files that survive a power cut."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from peer.protocol.values import Buffer


class Disk(Protocol):
    """One flat folder. Nothing is durable until both the file and the folder are synced."""

    def names(self) -> list[str]: ...
    def read(self, name: str) -> bytes | None: ...
    def read_into(self, name: str, buffer: memoryview) -> int: ...
    def write(self, name: str, parts: Iterable[Buffer]) -> None: ...
    def sync(self, name: str) -> None: ...
    def rename(self, old: str, new: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def sync_folder(self) -> None: ...


class FolderDisk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def names(self) -> list[str]:
        return os.listdir(self._folder) if self._folder.exists() else []  # noqa: PTH208

    def read(self, name: str) -> bytes | None:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def read_into(self, name: str, buffer: memoryview) -> int:
        with (self._folder / name).open("rb") as file:
            return file.readinto(buffer)

    def write(self, name: str, parts: Iterable[Buffer]) -> None:
        if not self._folder.exists():
            self._folder.mkdir(exist_ok=True)
            self.sync("..")
        path = self._folder / name
        try:
            with path.open("wb") as file:
                file.writelines(parts)
        except OSError:
            path.unlink(missing_ok=True)  # a full disk gets its space back
            raise

    def sync(self, name: str) -> None:
        descriptor = os.open(self._folder / name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rename(self, old: str, new: str) -> None:
        (self._folder / old).replace(self._folder / new)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def sync_folder(self) -> None:
        self.sync(".")


def replace_durably(disk: Disk, name: str, parts: Iterable[Buffer]) -> None:
    """After a crash the file is whole, old or new; after the return it is the new one."""
    temporary = f".{name}.tmp"
    disk.write(temporary, parts)
    disk.sync(temporary)
    disk.rename(temporary, name)
    disk.sync_folder()


def write_durably(path: Path, content: bytes) -> None:
    replace_durably(FolderDisk(path.parent), path.name, [content])
