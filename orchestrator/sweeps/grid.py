"""Reads a sweep file into the points of its grid. docs/sweeps.md describes the file."""

import itertools
import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.report.series import SCENE_KEYS
from orchestrator.report.tables import COSTS
from orchestrator.run_files import resolved, spelt_alike
from orchestrator.sweeps.cells import setting_of
from peer.catalog import refuse_unused, unused_keys
from peer.errors import UserError, suggest
from peer.settings import Settings
from peer.text_files import read_toml

Values = dict[str, Any]
MAX_CELLS = 20_000
_SECTIONS = ("grid", "tune", "reduced")
_HEADINGS = ("seeds", "title", "figure", "note")
_NOTES = ("name", "published")
_LISTS = ("shares", "outages", "categorical", "ignore")  # settings whose one value is a list


class Point(NamedTuple):
    values: Values
    choices: dict[str, list[Any]]  # to be tuned
    name: str = ""
    published: str = ""
    named: frozenset[str] = frozenset()  # the settings that the name stands for
    meant: frozenset[str] = frozenset()  # those that were given for this very algorithm

    @property
    def candidates(self) -> list[Values]:
        return [dict(zip(self.choices, each, strict=True)) for each in _product(self.choices)]

    def without(self, keys: Collection[str]) -> Point:
        return self._replace(
            values=_without(self.values, keys), choices=_without(self.choices, keys)
        )


class Grid(NamedTuple):
    title: str
    figure: str  # the key of the result that a summary shows
    note: str
    points: list[Point]
    seeds: list[int]


def read_grid(file: Path, flags: Values, reduced: bool, seeds: int | None = None) -> Grid:
    """A flag holds for every point."""
    top = spelt_alike(read_toml(file), file)
    grid, tune, smaller = (_section(top, name, file) for name in _SECTIONS)
    if reduced and not smaller:
        raise UserError(f"--reduced needs a [reduced] section, and {file} has none.")
    over = _section(smaller, "grid", file) if reduced else {}
    if reduced:
        tune |= _section(smaller, "tune", file)
        top |= smaller
    title = str(top.pop("title", file.stem)) + ", reduced" * reduced
    note, figure = str(top.pop("note", "")), str(top.pop("figure", ""))
    if not figure.startswith("test_") and (figure := figure.lower()) not in ("", *COSTS):
        raise UserError(f"{file}: 'figure' is test_NAME or one of {', '.join(COSTS)}.")
    flags, grid = resolved(flags, Path()), grid | over
    given_seeds = [_take_seeds(place, file) for place in (top, grid, flags)] + [_seeds(seeds)]
    base, axes = _point(top | {"tune": tune}, file), dict[str, list[Point]]()
    for key, entries in grid.items():
        fixed = _options_apart(smaller) if reduced and key not in over else {}
        axes[key] = [point.without(fixed) for point in _axis(key, entries, file)]
    points, last_seeds = _checked_points(base, axes, flags), [[0], *filter(None, given_seeds)][-1]
    trials = sum(math.prod(map(len, p.choices.values())) for p in points if p.choices)
    _check_size(trials + len(points) * len(last_seeds))
    return Grid(title, figure, note, points, last_seeds)


def _product(axes: dict[str, list[Any]]) -> Iterable[tuple[Any, ...]]:
    _check_size(math.prod(map(len, axes.values())))
    return itertools.product(*axes.values())


def _check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise UserError(f"A sweep of {cells:,} cells or more is past the limit of {MAX_CELLS:,}.")


def _section(table: Values, name: str, file: Path) -> Values:
    if not isinstance(section := table.pop(name, {}), dict):
        raise UserError(f"{file}: '{name}' has to be a section, [{name}].")
    return _options_apart(spelt_alike(section, file))


def _take_seeds(table: Values, file: Path) -> list[int]:
    if "seed" in table and "seeds" in table:
        raise UserError(f"{file}: give 'seed' or 'seeds', not both.")
    if "seed" in table:
        return _seeds(_listed(table.pop("seed")))
    return _seeds(table.pop("seeds", None))


def _seeds(given: object) -> list[int]:
    if given is None:
        return []
    if str(given).isdecimal() and (count := int(str(given))):
        _check_size(count)
        return list(range(count))
    if isinstance(given, list) and given and all(str(seed).isdecimal() for seed in given):
        return list(dict.fromkeys(map(int, given)))
    raise UserError(f"seeds = {given!r:.60}: give their number, or a list such as [0, 1, 2].")


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axis(key: str, entries: object, file: Path) -> list[Point]:
    """The values of one setting; or, under any name, tables of several."""
    if not (entries := _listed(entries)):
        raise UserError(f"{file}: '{key}' in [grid] is empty.")
    if key in _LISTS and not isinstance(entries[0], list | str):
        entries = [entries]
    if key.startswith("options."):
        return [Point({key: entry}, {}) for entry in entries]
    are_tables = key != "options"
    points = [_point(e if are_tables and isinstance(e, dict) else {key: e}, file) for e in entries]
    for point in points:
        if (
            point.name
            and point.values
            and point.values.keys() <= {*SCENE_KEYS}
            and not point.choices
        ):
            raise UserError(f"{file}: 'name' labels a method, and '{point.name}' is none.")
    return points


def _chosen(axis: list[Point], flags: Values) -> list[Point]:
    """`--algorithm` picks among the methods, so that it runs under no other's name."""
    if not (wanted := flags.get("algorithm")):
        return axis
    return [p for p in axis if p.values.get("algorithm", wanted) == wanted] or [Point({}, {})]


def _point(table: Values, file: Path) -> Point:
    table = spelt_alike(table, file)
    choices = {key: _listed(each) for key, each in _section(table, "tune", file).items()}
    name, published = (str(table.pop(key, "")) for key in _NOTES)
    table = _options_apart(table)
    for key in (*table, *choices):
        if key in ("seed", "seeds"):
            raise UserError(f"{file}: 'seeds' stands at the top, and holds for all of the grid.")
        if setting_of(key) not in Settings.model_fields:
            known = (*Settings.model_fields, *_SECTIONS, *_NOTES, *_HEADINGS)
            raise UserError(f"{file}: unknown setting '{key}'.{suggest(key, known)}")
        if isinstance(table.get(key), list) and key not in _LISTS:
            raise UserError(f"{file}: '{key}' has several values, so it belongs under [grid].")
        if choices.get(key) == []:
            raise UserError(f"{file}: '{key}' in [tune] is empty.")
    choices = {
        key: [resolved({key: value}, file.parent)[key] for value in values]
        for key, values in choices.items()
    }
    return Point(resolved(table, file.parent), choices, name, published)


def _merged(layers: list[Point]) -> Point:
    """A later layer overrides an earlier one, whether it gives a value or tunes it."""
    values, choices = Values(), dict[str, list[Any]]()
    for layer in layers:
        choices = _without(choices, layer.values) | layer.choices
        values = _without(values | layer.values, layer.choices)
    name, published = (", ".join(filter(None, (getattr(p, n) for p in layers))) for n in _NOTES)
    named = frozenset(key for layer in layers if layer.name for key in layer.values)
    own = [p for p in layers[1:-1] if "algorithm" in p.values]
    meant = frozenset(key for layer in own for key in (*layer.values, *layer.choices))
    return Point(values, choices, name, published, named, meant)


def _without(table: Values, keys: Collection[str]) -> Values:
    return {k: value for k, value in table.items() if k not in keys and setting_of(k) not in keys}


def _options_apart(table: Values) -> Values:
    """Each option is varied like a setting of its own, under the key options.NAME."""
    if not isinstance(options := table.get("options"), dict):
        return table
    return _without(table, ["options"]) | {f"options.{k}": value for k, value in options.items()}


def _points(base: Point, axes: dict[str, list[Point]], flags: Values) -> list[Point]:
    chosen = {key: _chosen(axis, flags) for key, axis in axes.items()}
    return [_merged([base, *layers, Point(flags, {})]) for layers in _product(chosen)]


def _without_unused(point: Point) -> Point:
    """A grid over algorithms may hold settings that only some of them have."""
    return point.without(unused_keys(point.values).keys())


def _keys(points: Iterable[Point]) -> set[str]:
    return {key for point in points for key in (*point.values, *point.choices)}


def _checked_points(base: Point, axes: dict[str, list[Point]], flags: Values) -> list[Point]:
    """A setting that no point uses is a mistake, unless it was a flag that left it over."""
    points = _points(base, axes, flags)
    kept = list(map(_without_unused, points))
    if strays := _keys(points) - _keys(kept):
        strays -= _keys(map(_without_unused, _points(base, axes, {}))) - flags.keys()
    for point in points:
        own = strays & _keys([point]) | point.meant
        refuse_unused(sorted(map(setting_of, own)), point.values)
    return kept
