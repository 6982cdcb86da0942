"""A command in a root made of layers, with mounts and processes of its own."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool


def in_root(
    layers: Sequence[Path], own: Path, mounts: Iterable[Mount], command: Sequence[str]
) -> list[str]:
    """The lowest layer comes first, and changes go to `own`/files. No mount outlives it."""
    root, files, work = own / "root", own / "files", own / "work"
    lower = ":".join(map(str, reversed(layers)))
    overlay = f"lowerdir={lower},upperdir={files},workdir={work}"
    steps: list[list[object]] = [
        ["mkdir", "-p", root, files, work],
        ["mount", "-t", "overlay", "-o", overlay, "overlay", root],
        ["mount", "-t", "proc", "proc", root / "proc"],
        ["mount", "-t", "sysfs", "-o", "ro", "sysfs", root / "sys"],
        ["mount", "-t", "tmpfs", "-o", "size=64m", "shm", root / "dev/shm"],  # Docker's default
    ]
    for source, target, read_only in mounts:
        inside = root / target.lstrip("/")
        steps += [["mkdir", "-p", inside if source.is_dir() else inside.parent]]
        steps += [] if source.is_dir() else [["touch", inside]]
        steps += [["mount", "--bind", "-o", "ro" if read_only else "rw", source, inside]]
    steps += [["exec", "chroot", root, *command]]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return ["unshare", "--mount", "--pid", "--fork", "sh", "-c", script]


def with_environment(environment: dict[str, str], folder: str = "/") -> list[str]:
    return ["env", "-i", "-C", folder, *(f"{key}={value}" for key, value in environment.items())]
