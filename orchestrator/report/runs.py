"""Finds the finished runs in the folders that a user names."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.run_folder import METRICS_FILE, RESULT_FILE, RUN_FILE, read_result
from orchestrator.sweeps.folder import CELLS_FOLDER, SWEEP_FILE, Listed, read_index
from peer.errors import UserError
from peer.history import Record

_NEEDED = {"settings", "updates", "bytes_sent", "relative_communication", "visits", "test_loss"}


class Run(NamedTuple):
    folder: Path
    result: dict[str, Any]
    listed: Listed = Listed("", "")
    figure: str = ""  # that its sweep is about
    note: str = ""
    planned_seeds: int = 1

    def records(self) -> list[Record]:
        file = self.folder / METRICS_FILE
        try:
            return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
        except ValueError:
            raise UserError(f"{file} is damaged.") from None


@dataclass
class Found:
    titles: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    trials: list[Run] = field(default_factory=list)
    missing: list[tuple[str, str]] = field(default_factory=list)  # what, and why

    def add(self, runs: list[Run], folder: Path, listed: Listed, *of_sweep: Any) -> None:
        if (result := read_result(folder)) is None:
            self.missing.append((listed.about, listed.error or "It has not finished."))
        elif lacking := _NEEDED - result.keys():
            raise UserError(f"{folder / RESULT_FILE} is damaged: it lacks '{min(lacking)}'.")
        else:
            runs.append(Run(folder, result, listed, *of_sweep))


def find_runs(folders: Sequence[Path]) -> Found:
    """Each is a run's or a sweep's folder, or holds such."""
    found = Found()
    for folder in dict.fromkeys(each.resolve() for given in folders for each in _within(given)):
        if not (folder / SWEEP_FILE).exists():
            found.add(found.runs, folder, Listed("", folder.name))
            continue
        index = read_index(folder)
        found.titles.append(index.title)
        for runs, cells in ((found.runs, index.cells), (found.trials, index.trials)):
            seeds = Counter(listed.point for listed in index.cells)
            for listed in cells:
                of_sweep = (index.figure, index.note, seeds[listed.point])
                found.add(runs, folder / CELLS_FOLDER / listed.cell, listed, *of_sweep)
    return found


def _within(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is no folder. Give the --out folder of a run or a sweep.")
    candidates = [folder, *sorted(folder.iterdir())]
    marks = (SWEEP_FILE, RESULT_FILE, RUN_FILE)
    if not (own := [c for c in candidates if any((c / mark).exists() for mark in marks)]):
        raise UserError(f"{folder} holds no run or sweep.")
    yield from own
