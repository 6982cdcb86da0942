"""A series' records as curves, on updates that all its seeds share."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.report.series import Series
from peer.history import Record

Numbers = NDArray[np.float64]
AXES = {
    "updates": "Updates",
    "models_sent": "Communication, in models sent",
    "bytes_sent": "Bytes sent",
    "seconds": "Seconds",
}
_MAX_POINTS, _LEAST_UPDATES_IN_A_LOSS = 80, 10


class Curve(NamedTuple):
    x: dict[str, Numbers]  # means over the seeds, by axis
    y: Numbers  # a row for each seed


def curves_of(series: Series, keys: list[str]) -> dict[str, Curve]:
    seeds = [sorted(run.records(), key=lambda each: each["updates"]) for run in series.runs]
    curves = {}
    for key in keys:
        kept = [[each for each in records if each.get(key) is not None] for records in seeds]
        if all(kept):
            curves[key] = _curve(kept, seeds, key)
    return curves


def _curve(kept: list[list[Record]], seeds: list[list[Record]], key: str) -> Curve:
    shortest = np.unique(_column(min(kept, key=lambda each: each[-1]["updates"]), "updates"))
    most = _MAX_POINTS
    if key == "train_loss":
        most = int(np.clip(shortest[-1] // _LEAST_UPDATES_IN_A_LOSS, 1, most))
    updates = np.array([part[-1] for part in np.array_split(shortest, min(most, len(shortest)))])
    sample = _means_up_to if key == "train_loss" else _values_at
    x = {axis: np.mean([_values_at(updates, each, axis) for each in seeds], 0) for axis in AXES}
    return Curve(x, np.array([sample(updates, each, key) for each in kept]))


def _column(records: list[Record], key: str) -> Numbers:
    return np.array([each[key] for each in records], np.float64)


def _values_at(updates: Numbers, records: list[Record], key: str) -> Numbers:
    if not (records := [each for each in records if each.get(key) is not None]):
        return np.full_like(updates, np.nan)
    return np.asarray(np.interp(updates, _column(records, "updates"), _column(records, key)))


def _means_up_to(updates: Numbers, records: list[Record], key: str) -> Numbers:
    """Each is the mean over the updates since the one before."""
    ends, edges = np.append(0, _column(records, "updates")), np.append(0, updates)
    totals = np.append(0, np.cumsum(np.diff(ends) * _column(records, key)))
    return np.asarray(np.diff(np.interp(edges, ends, totals)) / np.diff(edges))
