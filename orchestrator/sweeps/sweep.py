"""Tunes the points that ask for it, then runs every point with every seed."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from orchestrator.run_folder import RESULT_FILE, read_result
from orchestrator.sweeps.cells import Cell, News, Runner
from orchestrator.sweeps.folder import CELLS_FOLDER, Index, Listed, check_is_free, write_index
from orchestrator.sweeps.grid import Grid, Point, Values
from peer.errors import UserError
from peer.serve import lock_folder


class Job(NamedTuple):
    cell: Cell
    listed: Listed


class Watcher(Protocol):
    def __call__(self, stage: str, to_do: list[Job], done: int) -> Callable[[News], None]: ...


class Sweep:
    """Making one checks every cell's settings, and writes nothing."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._errors = grid, dict[str, str]()
        first = grid.points[0].values
        self._varying = {
            key
            for point in grid.points
            for key in point.values.keys() | first.keys()
            if point.values.get(key) != first.get(key)
        }
        # With a seed of its own, a trial shares neither luck nor holdout with the cells.
        validated = {"seed": max(grid.seeds) + 1, "validation": True}
        self._trials = [
            [self._job(p, each | validated) for each in p.candidates] if p.choices else []
            for p in grid.points
        ]
        self.trials = _once(job for jobs in self._trials for job in jobs)
        self.jobs = self._jobs([point.candidates[0] for point in grid.points])

    def conduct(self, folder: Path, run: Runner, watch: Watcher) -> None:
        check_is_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with lock_folder(folder):
            if self.trials:
                self._complete("Tuning", self.trials, folder, run, watch)
                self.jobs = self._jobs(self._best_candidates(folder / CELLS_FOLDER))
            self._complete("Cells", self.jobs, folder, run, watch)

    def _job(self, point: Point, own: Values) -> Job:
        values = point.values | own
        shown = [key for key in values if key in own or key in self._varying - point.named]
        about = ", ".join(
            [point.name] * bool(point.name) + [f"{key} = {_short(values[key])}" for key in shown]
        )
        try:
            cell = Cell.of(values)
        except UserError as error:
            raise UserError(f"In the cell with {about}: {error}") from None
        notes = () if "validation" in own else (point.published, (*point.choices,))
        return Job(cell, Listed(cell.name, about, point.name, *notes))

    def _jobs(self, chosen: list[Values]) -> list[Job]:
        """Seed by seed, so that a sweep which is cut short has some of everything."""
        return _once(
            self._job(point, own | {"seed": seed})
            for seed in self._grid.seeds
            for point, own in zip(self._grid.points, chosen, strict=True)
        )

    def _best_candidates(self, root: Path) -> list[Values]:
        best = []
        for point, trials in zip(self._grid.points, self._trials, strict=True):
            merits = [_merit(read_result(root / trial.cell.name)) for trial in trials]
            best.append(point.candidates[merits.index(max(merits)) if merits else 0])
        return best

    def _complete(
        self, stage: str, jobs: list[Job], folder: Path, run: Runner, watch: Watcher
    ) -> None:
        root, by_cell = folder / CELLS_FOLDER, {job.cell.name: job for job in jobs}
        to_do = [job for name, job in by_cell.items() if not (root / name / RESULT_FILE).exists()]
        self._write(folder, jobs)
        show = watch(stage, to_do, len(by_cell) - len(to_do))
        if not to_do:
            return
        with closing(run([job.cell for job in to_do], root)) as heard:
            for news in heard:
                if news.error:
                    self._errors[news.cell] = news.error
                    self._write(folder, jobs)
                show(news)

    def _write(self, folder: Path, under_way: list[Job]) -> None:
        """Which cells there are is not known before the trials have ended."""
        cells, trials = (
            [job.listed._replace(error=self._errors.get(job.cell.name, "")) for job in jobs]
            for jobs in ([] if under_way is self.trials else under_way, self.trials)
        )
        write_index(folder, Index(self._grid.title, self._grid.figure, cells, trials))


def _once(jobs: Iterable[Job]) -> list[Job]:
    return list({(job.cell.name, job.listed.name): job for job in jobs}.values())


def _short(value: object) -> object:
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _merit(result: dict[str, Any] | None) -> tuple[float, ...]:
    """The fewest updates to the target, then the highest accuracy, then the least loss."""
    if result is None:
        return (-math.inf,)
    loss = math.inf if result["test_loss"] is None else result["test_loss"]
    updates = result["updates"] if result.get("reached_target") else 1e18
    return -updates, result["test_accuracy"] or 0, -loss
