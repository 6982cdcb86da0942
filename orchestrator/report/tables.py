"""The tables of a report, as numbers for CSV and as text for people."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from rich.filesize import decimal

from orchestrator.report.published import in_table_2
from orchestrator.report.series import Series, grouped

Show = Callable[[float], str]


class Spread(NamedTuple):
    """Over the seeds."""

    values: Sequence[float]
    show: Show

    @property
    def mean(self) -> str:
        return self.show(fmean(self.values)) if self.values else ""

    @property
    def range(self) -> str:
        ends = [self.show(end(self.values)) for end in (min, max) if self.values]
        return " to ".join(ends) if len(set(ends)) > 1 else ""

    def __str__(self) -> str:
        return f"{self.mean} ({self.range})" if self.range else self.mean


Cell = str | Spread


class Table(NamedTuple):
    name: str  # of its file
    title: str
    note: str
    columns: dict[str, list[Cell]]

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def for_csv(self) -> list[tuple[object, ...]]:
        """A figure is its mean, with the least and the greatest beside it where seeds differ."""
        columns: list[list[object]] = []
        for head, cells in self.columns.items():
            parts: dict[str, Callable[[Sequence[float]], float]] = {head: fmean}
            if any(isinstance(cell, Spread) and len(set(cell.values)) > 1 for cell in cells):
                parts |= {f"{head}, least": min, f"{head}, greatest": max}
            columns += [[name, *(_number(c, of) for c in cells)] for name, of in parts.items()]
        return list(zip(*columns, strict=True))


def _number(cell: Cell, of: Callable[[Sequence[float]], float]) -> object:
    if isinstance(cell, str):
        return cell
    if not cell.values:
        return ""
    return int(value) if (value := float(f"{of(cell.values):.14g}")).is_integer() else value


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 100 else _count(value)


def _loss(value: float) -> str:
    return f"{value:#.4g}"


def _bytes(value: float) -> str:
    return decimal(round(value))


_SPREADS = "Means over the seeds, with the least and the greatest."
_MAX_NAME_CHARS = 80
_ROUNDS = "rounds_to_target"
PERCENTAGES = ("train_accuracy", "test_accuracy")
COSTS: dict[str, Show] = {
    _ROUNDS: _count,
    "updates": _count,
    "gradient_evaluations": _count,
    "relative_communication": _short,
    "busiest_communication": _short,
    "bytes_sent": _bytes,
    "seconds": _short,
}


def keys_of_tests(series: Sequence[Series]) -> list[str]:
    keys = (key for each in series for key in each.runs[0].result if key.startswith("test_"))
    return [key for key in dict.fromkeys(keys) if any(each.values(key) for each in series)]


def title_of(key: str) -> str:
    return key.replace("_", " ").capitalize() + ", %" * (key in PERCENTAGES)


def _figure(series: Series, key: str) -> Cell:
    if key == "test_accuracy":
        return Spread([100 * value for value in series.values(key)], "{:.1f}".format)
    if key == _ROUNDS and (reached := series.values("reached_target")):
        if all(reached):
            return Spread(series.values("rounds"), _count)
        return f"{reached.count(False)} of {len(reached)} over {max(series.values('rounds')):,}"
    return Spread(series.values(key), COSTS.get(key, _loss))


def _filled(columns: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
    return {head: cells for head, cells in columns.items() if any(map(str, cells))}


def _tuned(series: Series) -> str:
    return ", ".join(f"{key} = {series.traits[key]}" for key in series.runs[0].listed.tuned)


def all_figures(series: Sequence[Series], name: str, title: str, note: str = _SPREADS) -> Table:
    series = [each for group in grouped(series, lambda s: s.scene).values() for each in group]
    columns: dict[str, list[Cell]] = {
        "Setting": [each.scene for each in series],
        "Method": [each.method for each in series],
        "Tuned to": [_tuned(each) for each in series],
        "Seeds": [str(len(each.runs)) for each in series],
    }
    for key in (*keys_of_tests(series), *COSTS):
        columns[title_of(key)] = [_figure(each, key) for each in series]
    return Table(name, title, note, _filled(columns))


def summaries(series: Sequence[Series]) -> list[Table]:
    """One for each figure that the runs are about."""
    return [_summary(group, key) for key, group in grouped(series, _main_key).items()]


def _main_key(series: Series) -> str:
    wanted = next((run.figure for run in series.runs if run.figure), "")
    keys = (wanted, _ROUNDS, *keys_of_tests([series]), "bytes_sent")
    return next(key for key in keys if str(_figure(series, key)))


def _summary(series: Sequence[Series], key: str) -> Table:
    """By method and setting, with the published figure beside ours."""
    methods, notes = grouped(series, lambda each: each.method), [_SPREADS]
    columns: dict[str, list[Cell]] = {"Method": list(methods)}
    for scene, group in grouped(series, lambda each: each.scene).items():
        ours: dict[str, Cell] = dict.fromkeys(methods, "")
        theirs, seeds = ours.copy(), ours.copy()
        for each in group:
            first, planned = each.runs[0], max(run.planned_seeds for run in each.runs)
            ours[each.method], theirs[each.method] = _figure(each, key), first.listed.published
            notes += [
                first.note,
                f"Some runs have no {first.figure}." * (first.figure not in ("", key)),
            ]
            if len(each.runs) < planned:
                seeds[each.method] = f"{len(each.runs)} of {planned}"
            if key == "test_accuracy" and not theirs[each.method] and (paper := in_table_2(each)):
                theirs[each.method] = str(paper)
                notes.append("Published: the paper's Table 2, for ResNet-20.")
        columns[scene or title_of(key)] = list(ours.values())
        for head, cells in (("seeds finished", seeds), ("published", theirs)):
            columns[f"{scene}, {head}" if scene else head.capitalize()] = list(cells.values())
    note = " ".join(filter(None, dict.fromkeys(notes)))
    return Table(f"summary-{file_name(key)}", title_of(key), note, _filled(columns))


def file_name(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", text.lower()))[:_MAX_NAME_CHARS]
