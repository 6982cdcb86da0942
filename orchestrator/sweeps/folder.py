"""A sweep's folder: a run folder for each cell, and the index that says what each stands for."""

import json
from pathlib import Path
from typing import NamedTuple

from orchestrator.run_folder import holds_other_files, read_versioned
from peer.disk import write_durably
from peer.errors import UserError

SWEEP_FORMAT = 1
SWEEP_FILE, CELLS_FOLDER = "sweep.json", "cells"
_LISTS = ("cells", "trials")


class Listed(NamedTuple):
    cell: str
    about: str  # what sets it apart from the other cells
    point: int = 0  # which it shares with its other seeds
    name: str = ""
    published: str = ""
    tuned: tuple[str, ...] = ()
    error: str = ""


class Index(NamedTuple):
    title: str
    figure: str
    note: str
    cells: list[Listed]
    trials: list[Listed]  # of tuning


def earlier_cells(folder: Path) -> list[Listed]:
    """Refuses a folder that is neither a sweep's nor free."""
    if (folder / SWEEP_FILE).exists():
        return read_index(folder).cells
    if folder.is_file() or holds_other_files(folder, SWEEP_FILE):
        raise UserError(f"{folder} holds something else. Give a new or empty --out folder.")
    return []


def write_index(folder: Path, index: Index) -> None:
    content = {"format": SWEEP_FORMAT} | index._asdict()
    content |= {key: [each._asdict() for each in getattr(index, key)] for key in _LISTS}
    write_durably(folder / SWEEP_FILE, json.dumps(content, indent=2).encode() + b"\n")


def read_index(folder: Path) -> Index:
    content = read_versioned(folder / SWEEP_FILE, SWEEP_FORMAT)
    try:
        cells, trials = ([Listed(**each) for each in content[key]] for key in _LISTS)
        return Index(content["title"], content["figure"], content["note"], cells, trials)
    except KeyError, TypeError:
        raise UserError(f"{folder / SWEEP_FILE} is damaged.") from None
