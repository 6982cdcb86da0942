"""The tasks and algorithms by name: their defaults, and the settings that are theirs alone."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from peer.errors import UserError

PAPERS, TUNED = "localized-sam", "localized-sam-tuned"
OUTAGE_SETTINGS = ("offline_share", "mean_down_s", "mean_up_s", "outages")


class Entry(NamedTuple):
    defaults: Mapping[str, Any] = {}
    keys: tuple[str, ...] = ()
    models: tuple[str, ...] = ()  # the names that a built-in task's `model` takes


_GREY_MODELS = ("cnn", "logistic")
_RESNETS = tuple(f"resnet{depth}" for depth in (8, 14, 20, 32, 44, 56, 110))
TASKS = {
    "digits": Entry({"updates": 600, "batch_size": 32}),
    "fashion-mnist": Entry({"model": "cnn"}, ("model",), _GREY_MODELS),
    "emnist": Entry({"model": "cnn"}, ("model",), _GREY_MODELS),
    "cifar10": Entry({"model": "resnet20"}, ("model",), _RESNETS),
    "cifar100": Entry({"model": "resnet32"}, ("model",), _RESNETS),
    "images": Entry(
        {"updates": 1000, "batch_size": 32}, ("model", "weights", "freeze", "image_size")
    ),
    "table": Entry(
        {"updates": 1000}, ("label", "objective", "categorical", "ignore", "decimal_mark")
    ),
}

_WALKING = (
    *("local_steps", "rho", "walk", "transition", "shares", "codec", "coarseness"),
    *OUTAGE_SETTINGS,
)
_ADAPTIVE = ("damping", "second_moment")
_STEP_SIZES = {"sgd": 0.05, "momentum": 0.5, "adam": 0.001}
_OPTIMIZED = ("optimizer", "momentum", *_ADAPTIVE)
_NOT_OF_OPTIMIZER = {"sgd": ("momentum", *_ADAPTIVE), "momentum": _ADAPTIVE}
_EVERY_ROUND = 10**9
_SERVED = ("compressor", "server_learning_rate")
_LOCAL = ("local_steps", "last_local_steps")


def _walk(local_steps: int, learning_rate: float, *keys: str, rho: float = 0) -> Entry:
    """As in the paper: exact weights, on a Markov walk."""
    defaults = {"local_steps": local_steps, "learning_rate": learning_rate, "rho": rho}
    return Entry(defaults | {"codec": "none", "walk": "markov"}, (*_WALKING, *keys))


def _rounds(local_steps: int, optimizer: str, *keys: str, **defaults: Any) -> Entry:
    defaults |= {"local_steps": local_steps, "optimizer": optimizer, "rho": 0, "codec": "none"}
    return Entry(defaults, ("rho", "weight_decay", "schedule", "target_accuracy", *keys))


WALK_ALGORITHMS = {
    TUNED: Entry({}, _WALKING),
    PAPERS: _walk(5, 0.001, *_ADAPTIVE, rho=0.05),
    "rw-sgd": _walk(1, 0.05),
    "rw-adam": _walk(1, 0.001, *_ADAPTIVE, "momentum", "moment_bits"),
    "rw-adam-no-momentum": _walk(5, 0.001, *_ADAPTIVE, "moment_bits"),
    "walkman": _walk(1, 0.05),
}
_USERS_OWN = _walk(5, 0.001, *_ADAPTIVE, "momentum", "moment_bits", "options")
ROUND_ALGORITHMS = {
    "centralized": _rounds(
        10, "momentum", "local_steps", *_OPTIMIZED, schedule="steps", weight_decay=1e-4
    ),
    "minibatch-sgd": _rounds(1, "sgd", "clients", "compressor", *_OPTIMIZED),
    "local-sgd": _rounds(5, "sgd", *_LOCAL, *_SERVED, *_OPTIMIZED),
    "fedavg": _rounds(5, "adam", "clients", *_LOCAL, *_SERVED, *_OPTIMIZED, clients=4),
    "scaffold": _rounds(5, "sgd", "clients", *_LOCAL, *_SERVED, clients=4),
    "mime": _rounds(5, "momentum", "clients", *_LOCAL, *_SERVED, *_OPTIMIZED, clients=4),
    "mime-lite": _rounds(5, "momentum", "clients", *_LOCAL, *_SERVED, *_OPTIMIZED, clients=4),
    "fedbuff": _rounds(
        5, "sgd", "clients", "local_steps", "buffer_size", "pace_spread", *_SERVED, *_OPTIMIZED
    ),
    "gossip": _rounds(1, "adam", "mixing", *_LOCAL, *_OPTIMIZED),
    "choco": _rounds(
        1, "sgd", "compressor", "consensus_step", *_LOCAL, *_OPTIMIZED, compressor="top-k:0.1"
    ),
}
ALGORITHMS = WALK_ALGORITHMS | ROUND_ALGORITHMS


def _entries(values: Mapping[str, Any]) -> list[tuple[str, Entry, list[Entry]]]:
    """For the task and the algorithm: its name, its entry, and all that it might have been."""
    task, algorithm = str(values.get("task", "digits")), str(values.get("algorithm", TUNED))
    return [
        (task, TASKS.get(task, Entry()), [*TASKS.values()]),
        (algorithm, ALGORITHMS.get(algorithm, _USERS_OWN), [*ALGORITHMS.values(), _USERS_OWN]),
    ]


def models_of(task: str) -> tuple[str, ...]:
    return TASKS.get(task, Entry()).models


def defaults_for(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: value for _, own, _ in _entries(values) for key, value in own.defaults.items()}
    if "optimizer" in defaults:
        optimizer = str(values.get("optimizer", defaults["optimizer"]))
        defaults["learning_rate"] = _STEP_SIZES.get(optimizer, 1)
    if values.get("target_accuracy"):
        defaults["evaluations"] = _EVERY_ROUND
    return defaults


def unused_keys(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that mean nothing with this task and algorithm, each with the one at fault."""
    optimizer = str((defaults_for(values) | dict(values)).get("optimizer")).lower()
    is_in_rounds = values.get("algorithm") in ROUND_ALGORITHMS
    lacking = _NOT_OF_OPTIMIZER.get(optimizer, ()) if is_in_rounds else ()
    return dict.fromkeys(lacking, f"the optimizer {optimizer}") | {
        key: name
        for name, own, others in _entries(values)
        for other in others
        for key in other.keys
        if key not in own.keys
    }


def refuse_unused(keys: Iterable[str], values: Mapping[str, Any]) -> None:
    unused = unused_keys(values)
    for key in keys:
        if key in unused:
            raise UserError(f"'{key}' is no setting of {PurePath(unused[key]).name}.")
