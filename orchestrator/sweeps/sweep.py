"""Tunes the points that ask for it, then runs every point with every seed."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from orchestrator.run_folder import RESULT_FILE, read_result
from orchestrator.sweeps.cells import Cell, News, Runner, setting_of
from orchestrator.sweeps.folder import CELLS_FOLDER, Index, Listed, earlier_cells, write_index
from orchestrator.sweeps.grid import Grid, Values
from peer.errors import UserError
from peer.serve import lock_folder

# With a seed of its own, a trial shares no luck with the cells, however many seeds they have.
_TRIAL = {"seed": 2**32 - 1, "validation": True}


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
        self._trials = [
            [self._job(number, each) for each in point.candidates] if point.choices else []
            for number, point in enumerate(grid.points)
        ]
        self.trials = _once(job for jobs in self._trials for job in jobs)
        self.jobs = self._jobs(dict(enumerate(point.candidates[0] for point in grid.points)))
        self._listed: list[Listed] = []
        self.untuned: list[Listed] = []  # a trial of each point whose trials have all failed

    def conduct(self, folder: Path, run: Runner, watch: Watcher) -> None:
        # Which cells there are now is not known before the trials have ended.
        self._listed = earlier_cells(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with lock_folder(folder):
            if self.trials:
                self._complete("Tuning", self.trials, folder, run, watch)
                self.jobs = self._jobs(self._best_candidates(folder / CELLS_FOLDER))
            self._listed = [job.listed for job in self.jobs]
            self._complete("Cells", self.jobs, folder, run, watch)

    def _job(self, number: int, own: Values, seed: int | None = None) -> Job:
        """Without a seed, a trial."""
        point = self._grid.points[number]
        own = own if seed is None else own | {"seed": seed}
        values = point.values | own
        telling = own.keys() | (self._varying - point.named)
        shown = [key for key in values if key in telling]
        about = ", ".join(
            [point.name] * bool(point.name) + [f"{key} = {_short(values[key])}" for key in shown]
        )
        try:
            cell = Cell.of(values | _TRIAL if seed is None else values)
        except UserError as error:
            raise UserError(f"In the cell with {about}: {error}") from None
        if seed is None:
            return Job(cell, Listed(cell.name, f"{about}, for tuning", number, point.name))
        tuned = tuple(dict.fromkeys(map(setting_of, point.choices)))
        return Job(cell, Listed(cell.name, about, number, point.name, point.published, tuned))

    def _jobs(self, chosen: dict[int, Values]) -> list[Job]:
        """Seed by seed, so that a sweep which is cut short has some of everything."""
        return _once(
            self._job(number, own, seed)
            for seed in self._grid.seeds
            for number, own in chosen.items()
        )

    def _best_candidates(self, root: Path) -> dict[int, Values]:
        best = {}
        for number, trials in enumerate(self._trials):
            results = [read_result(root / trial.cell.name) for trial in trials]
            if trials and not any(results):
                self.untuned.append(self._with_error(trials[0].listed))
                continue
            merits, candidates = [*map(_merit, results)], self._grid.points[number].candidates
            best[number] = candidates[merits.index(max(merits)) if merits else 0]
        return best

    def _complete(
        self, stage: str, jobs: list[Job], folder: Path, run: Runner, watch: Watcher
    ) -> None:
        root, by_cell = folder / CELLS_FOLDER, {job.cell.name: job for job in jobs}
        to_do = [job for name, job in by_cell.items() if not (root / name / RESULT_FILE).exists()]
        self._write(folder)
        show = watch(stage, to_do, len(by_cell) - len(to_do))
        if not to_do:
            return
        with closing(run([job.cell for job in to_do], root)) as heard:
            for news in heard:
                if news.error:
                    self._errors[news.cell] = news.error
                    self._write(folder)
                show(news)

    def _write(self, folder: Path) -> None:
        grid, trials = self._grid, [self._with_error(job.listed) for job in self.trials]
        cells = [*map(self._with_error, self._listed)]
        write_index(folder, Index(grid.title, grid.figure, grid.note, cells, trials))

    def _with_error(self, listed: Listed) -> Listed:
        return listed._replace(error=self._errors.get(listed.cell, listed.error))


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
