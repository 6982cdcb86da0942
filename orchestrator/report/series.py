"""Groups runs that differ only in their seed, and names each group by what sets it apart."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from orchestrator.report.runs import Run
from peer.catalog import OUTAGE_SETTINGS, TUNED, defaults_for, models_of
from peer.checksum import checksum
from peer.settings import NAMES_OR_PATHS, Settings

# These make a problem, on which methods are compared. All other settings make a method.
SCENE_KEYS = (
    *("task", "model", "data", "label", "validation", "partition", "topology", "peers"),
    *(*OUTAGE_SETTINGS, "task_sha256", "edges"),
)
_WITHOUT_EFFECT = ("seed", "workers", "start_timeout_s")
_AS_IF_UNSET = {"threads": 1, "offline_share": 0}
_SOURCES = {"task_sha256": "task code", "algorithm_sha256": "code", "edges": "edges"}
_DEFAULTS = Settings().model_dump(mode="json")


@dataclass
class Series:
    runs: list[Run]  # one for each seed
    traits: dict[str, Any]
    scene: str = ""
    method: str = ""

    @property
    def name(self) -> str:
        return self.runs[0].listed.name or PurePath(self.traits["algorithm"]).stem

    @property
    def graph(self) -> str:
        return f"{PurePath(self.traits['topology']).name} of {self.traits['peers']}"

    def is_default(self, key: str) -> bool:
        if key not in _DEFAULTS or (key == "local_steps" and self.traits["algorithm"] == TUNED):
            return True  # that K follows the run's length
        return bool(self.traits[key] == defaults_for(self.traits).get(key, _DEFAULTS[key]))

    def values(self, key: str) -> list[float]:
        return [value for run in self.runs if (value := run.result.get(key)) is not None]


class Comparison(NamedTuple):
    series: list[Series]
    shared: str  # what holds for all


def compare(runs: Iterable[Run]) -> Comparison:
    groups = grouped(runs, lambda run: json.dumps([run.listed.name, _traits(run)], sort_keys=True))
    series = [
        Series(list({run.result["settings"]["seed"]: run for run in group}.values()), _traits(run))
        for group in groups.values()
        for run in group[:1]
    ]
    varying = _varying(series)
    _name_scenes(series, [key for key in SCENE_KEYS if key in varying])
    _name_methods(series, [key for key in varying if key not in (*SCENE_KEYS, "algorithm")])
    first = series[0]
    shared = [
        key
        for key in first.traits
        if key not in (*varying, "algorithm", "threads", "data")
        if key in ("task", "topology", "peers", "updates", "batch_size")
        or (key == "model" and models_of(first.traits["task"]))
        or not first.is_default(key)
    ]
    return Comparison(series, ", ".join(_phrases(first, shared)))


def grouped[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _traits(run: Run) -> dict[str, Any]:
    settings = _DEFAULTS | run.result["settings"] | {"peers": len(run.result["visits"])}
    traits = {key: value for key, value in settings.items() if key not in _WITHOUT_EFFECT}
    traits |= {key: None for key, value in _AS_IF_UNSET.items() if traits[key] == value}
    if not traits["target_accuracy"]:  # then tests do not end the run
        traits["evaluations"] = _DEFAULTS["evaluations"]
    return traits | {key: run.result.get(key) for key in (*_SOURCES, "command")}


def _varying(series: Sequence[Series]) -> list[str]:
    first = series[0].traits
    return [key for key in first if any(each.traits.get(key) != first[key] for each in series)]


def _name_scenes(series: list[Series], keys: list[str]) -> None:
    """Paths, code and edges are named only where nothing else tells two scenes apart."""
    plain = [key for key in keys if key not in (*_SOURCES, "data")]
    for group in grouped(series, lambda each: str(_phrases(each, plain))).values():
        rest = [key for key in _varying(group) if key in keys]
        for each in group:
            each.scene = ", ".join(_phrases(each, plain) + _phrases(each, rest, in_full=True))


def _name_methods(series: list[Series], keys: list[str]) -> None:
    for group in grouped(series, lambda each: (each.scene, each.name)).values():
        apart = _varying(group)
        for each in group:
            listed = each.runs[0].listed
            odd = [] if listed.name else [key for key in keys if not each.is_default(key)]
            shown = [key for key in ("algorithm", *keys) if key in apart or key in odd]
            tuned = [key for key in listed.tuned if key not in apart]
            given = _phrases(each, [key for key in shown if key not in tuned], in_full=True)
            each.method = ", ".join(
                [each.name, *given, *(f"{key} tuned" for key in tuned if not listed.name)]
            )


def _phrases(series: Series, keys: Sequence[str], in_full: bool = False) -> list[str]:
    phrases = []
    for key in keys:
        if (value := series.traits[key]) in (None, [], {}):
            continue
        if key in NAMES_OR_PATHS and not in_full:
            value = PurePath(value).name
        if key in ("topology", "peers") and not in_full:
            alone = f"{value} peers" if key == "peers" else value
            phrases.append(series.graph if {"topology", "peers"} <= {*keys} else alone)
        elif key in _SOURCES:
            phrases.append(f"{_SOURCES[key]} {checksum(json.dumps(value).encode()).hex()[:6]}")
        elif key == "model" and not models_of(series.traits["task"]) and series.is_default(key):
            continue
        else:
            phrases.append(str(value) if key in ("task", "model") else f"{key} = {value}")
    return list(dict.fromkeys(phrases))
