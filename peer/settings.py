"""The settings of a run: one model for RUN.toml, the flags and peer.toml."""

import math
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from peer.errors import UserError, suggest
from peer.protocol.values import Rules

MAX_PEERS = 4096
MAX_IMAGE_SIZE = 4096
SURVEYED_TASKS = ("images", "table")  # their model depends on what the hosts hold
DATA_SETS = ("digits", "fashion-mnist", "cifar10", "cifar100")
BUILT_IN_TASKS = (*DATA_SETS, *SURVEYED_TASKS)
DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}
NAMED_WEIGHTS = ("imagenet", "none")
BUILT_IN_TOPOLOGIES = ("ring", "expander", "exponential", "chord", "complete")
NAMES_OR_PATHS = {
    "task": BUILT_IN_TASKS,
    "topology": BUILT_IN_TOPOLOGIES,
    "weights": NAMED_WEIGHTS,
    "data": (),
}
PAPERS, TUNED = "localized-sam", "localized-sam-tuned"
_PAPERS_DEFAULTS = {"local_steps": 5, "learning_rate": 0.001, "codec": "none", "walk": "markov"}
_TASKS_DEFAULTS = {
    "digits": {"updates": 600, "batch_size": 32},
    "images": {"updates": 1000, "batch_size": 32},
    "table": {"updates": 1000},
}
HOSTS_OWN = (
    *("data", "weights", "decimal_mark", "start_timeout_s"),
    *("precision", "device", "threads", "workers", "cuda_graphs"),
)
ONLY_FOR = {
    PAPERS: ("damping", "second_moment"),
    "table": ("label", "objective", "categorical", "ignore", "decimal_mark"),
    "images": ("model", "weights", "freeze", "image_size"),
}
_LEAST_VISITS = 1.5  # per peer
OUTAGE_SETTINGS = ("offline_share", "mean_down_s", "mean_up_s", "outages")
_PARTITION_RANGES = {"dirichlet": (1e-3, 1e6), "similarity": (0.0, 100.0)}

Walk = Literal["markov", "non-backtracking", "self-repellent"]
WALKS = get_args(Walk)
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1, le=10**12)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task: str = Field("digits", description=f"{', '.join(BUILT_IN_TASKS)}, or a task file (.py).")
    data: str | None = Field(None, description="Where the data is. Built-in tasks download it.")
    partition: str = Field(
        "uniform", description="uniform, dirichlet:ALPHA, similarity:PERCENT, or none."
    )
    holdout: float | None = Field(
        None,
        ge=0,
        le=0.5,
        description="The share kept for testing: 0.1, or 0 if there is test data.",
    )

    label: str | None = Field(None, description="The column to predict.")
    objective: Literal["auto", "classification", "regression"] = Field(
        "auto", description="classification, regression, or auto: by the label's values."
    )
    categorical: tuple[str, ...] = Field((), description="Columns whose numbers are only names.")
    ignore: tuple[str, ...] = Field((), description="Columns to leave out.")
    decimal_mark: Literal["auto", "point", "comma"] = Field("auto", description="As in 1.5 or 1,5.")

    model: str = Field("resnet18", description="One of torchvision's classifiers.")
    weights: str = Field("imagenet", description="To start from: imagenet, none, or a file.")
    freeze: bool = Field(False, description="Train the last layer alone.")
    image_size: int = Field(
        224, ge=8, le=MAX_IMAGE_SIZE, description="The input's side, in pixels."
    )

    topology: str = Field(
        "ring", description=f"{', '.join(BUILT_IN_TOPOLOGIES)}, or the path of an edge list."
    )
    peers: int | None = Field(
        None, ge=1, le=MAX_PEERS, description="How many: 4, or all in the edge list or hosts file."
    )
    transition: Literal["auto", "uniform", "metropolis-hastings"] = Field(
        "auto", description="The matrix: auto is metropolis-hastings where edges are two-way."
    )
    shares: tuple[Positive, ...] | None = Field(
        None, description="Each peer's weight in the visits, such as 1,1,2,4. Equal if not given."
    )
    walk: Walk = Field(
        "non-backtracking", description="non-backtracking, self-repellent, or the paper's: markov."
    )

    algorithm: Literal["localized-sam-tuned", "localized-sam"] = Field(
        "localized-sam-tuned",
        description=f"{TUNED}, or the paper's {PAPERS} with the paper's K, step, walk and codec.",
    )
    updates: Count = Field(
        4000, description="The run's length (600 for digits, 1,000 for images and table)."
    )
    local_steps: Count = Field(
        16, description="K: updates per visit, on average. Fewer in a short run."
    )
    rho: float = Field(0.05, ge=0, description="The radius of SAM's ascent.")
    learning_rate: Positive = Field(0.038, description="The step, relative to the weights' size.")
    damping: Positive = Field(1e-5, description=f"For {PAPERS}: delta, added to v under the root.")
    second_moment: Literal["sum", "average"] = Field(
        "sum", description=f"For {PAPERS}: v as a sum of squared gradients, or Adam's average."
    )
    batch_size: Count = Field(128, description="Samples per update (32 for digits and images).")
    seed: int = Field(0, ge=0, lt=2**32, description="Fixes the model, data, graph and walk.")
    evaluations: int = Field(10, ge=1, description="How often the model is tested.")
    codec: Literal["none", "delta"] = Field(
        "delta", description="none sends the exact weights, delta their rounded change."
    )
    coarseness: float = Field(
        1.5, gt=0, le=10, description="delta's rounding step, in units of a visit's change."
    )

    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="auto is bfloat16 where the hardware has it."
    )
    device: str = Field("auto", description="auto, cpu, cuda, cuda:1, ...")
    threads: int | None = Field(
        None, ge=1, le=1024, description="One per core, or one for a small model."
    )
    workers: int | None = Field(None, ge=0, le=256, description="For loading data: up to four.")
    cuda_graphs: bool = Field(True, description="Let a GPU replay a small model's update.")

    failure_timeout_s: float = Field(
        10, ge=0.1, le=86400, description="How long a peer may be silent before it counts as down."
    )
    start_timeout_s: float = Field(
        300, ge=0, description="How long a new run waits for peers that are not up yet."
    )
    quorum: float = Field(
        0.5, ge=0, lt=1, description="The walk pauses unless it reaches more than this share."
    )
    bridge: bool = Field(True, description="Step off the graph where dead peers cut it.")

    offline_share: float | None = Field(
        None, ge=0, lt=1, description="Keep this share of the peers offline, in changing sets."
    )
    mean_down_s: Positive | None = Field(None, description="The mean length of an outage (60).")
    mean_up_s: Positive | None = Field(None, description="The mean time between a peer's outages.")
    outages: tuple[str, ...] = Field(
        (), description="Listed outages, such as peer-1@10-40,peer-2@60 (seconds into the walk)."
    )
    simulated_update_s: Positive = Field(
        0.15, description="How long an update takes on the clock of a simulation with outages."
    )

    @model_validator(mode="before")
    @classmethod
    def _as_people_type_it(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in given.items():
            field = cls.model_fields.get(key)
            if isinstance(value, str) and field:
                if not value.strip() and key not in ("outages", "categorical", "ignore"):
                    raise ValueError(f"'{key}' is empty")
                if get_origin(field.annotation) is Literal or _is_built_in(key, value):
                    value = value.strip().lower()
                elif key in ("shares", "outages"):
                    value = value.replace(",", " ").split()
                elif key in ("categorical", "ignore"):
                    value = [name.strip() for name in value.split(",") if name.strip()]
            elif isinstance(value, bool) and field and field.annotation is not bool:
                raise ValueError(f"'{key}' cannot be true or false")
            values[key] = value
        of_task = _TASKS_DEFAULTS.get(str(values.get("task", "digits")), {})
        return of_task | (_PAPERS_DEFAULTS if values.get("algorithm") == PAPERS else {}) | values

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        for owner, keys in ONLY_FOR.items():
            chosen = self.algorithm if owner == PAPERS else self.task
            for key in keys if chosen != owner else ():
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"'{key}' is a setting of {owner}, not of {chosen}.")
        if self.task in SURVEYED_TASKS and self.data is None:
            raise ValueError(
                f"The task {self.task} needs `data`: a CSV file, or a folder of images."
            )
        if self.task == "table" and self.label is None:
            raise ValueError("The task table needs `label`: the column to predict.")
        return self

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str) -> str:
        if task not in BUILT_IN_TASKS and not task.endswith(".py"):
            choices = ", ".join(BUILT_IN_TASKS)
            raise ValueError(f"use {choices} or a .py file.{suggest(task, BUILT_IN_TASKS)}")
        return task

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, partition: str) -> str:
        kind, _, argument = partition.lower().replace(" ", "").partition(":")
        if kind in ("uniform", "none") and not argument:
            return kind
        if kind not in _PARTITION_RANGES:
            hint = suggest(kind, ["uniform", "none", *_PARTITION_RANGES])
            raise ValueError(f"use uniform, dirichlet:ALPHA, similarity:PERCENT or none.{hint}")
        low, high = _PARTITION_RANGES[kind]
        try:
            number = float(argument.removesuffix("%") if kind == "similarity" else argument)
        except ValueError:
            number = math.nan
        if not low <= number <= high:
            raise ValueError(f"'{kind}:' has to be followed by a number from {low:g} to {high:g}")
        return f"{kind}:{number:g}"

    @property
    def rules(self) -> Rules:
        by_size = self.algorithm == TUNED and self.shares is None
        return Rules(**self.model_dump(include=set(Rules._fields)), steps_by_size=by_size)

    def for_peers(self, peers: int) -> Self:
        """Unless K is given, visits are short enough for the walk to reach every peer."""
        if "local_steps" in self.model_fields_set:
            return self
        steps = min(self.local_steps, max(1, int(self.updates / (_LEAST_VISITS * peers))))
        return self.model_copy(update={"local_steps": steps})

    def shared(self) -> dict[str, Any]:
        """What all peers have to agree on. The rest may differ from host to host."""
        return self.model_dump(mode="json", exclude=set(HOSTS_OWN))

    def for_run(self, sent: Self, imposed: Collection[str]) -> Self:
        """The operator's settings on this host. They cannot point to a file of their choosing."""
        if sent.task != self.task and PurePath(sent.task).name != sent.task:
            raise UserError(f"the task {sent.task!r:.80} is no file of the peer's own folder")
        if "weights" in imposed and sent.weights not in NAMED_WEIGHTS:
            raise UserError("`weights` names a file")
        own = {key: getattr(self, key) for key in HOSTS_OWN if key not in imposed}
        return sent.model_copy(update=own)

    def with_data_for(self, task: str) -> Self:
        """A built-in data set is not to be found where another task's data is."""
        is_elsewhere = self.task in DATA_SETS and self.task != task
        return self.model_copy(update={"data": None}) if is_elsewhere else self


def _is_built_in(key: str, value: str) -> bool:
    return key in ("device", "model") or value.strip().lower() in NAMES_OR_PATHS.get(key, ())


def parse_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise UserError("\n".join(map(explain, error.errors()))) from None


def explain(error: ErrorDetails) -> str:
    """One of pydantic's findings, as a sentence."""
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str)), None)
    message = error["msg"].removeprefix("Value error, ")
    if key is None:
        return message
    if error["type"] == "extra_forbidden":
        return f"Unknown setting '{key}'.{suggest(key, Settings.model_fields)}"
    if error["type"] == "missing":
        return f"'{key}' is missing."
    if error["type"] == "literal_error" and key in Settings.model_fields:
        choices = get_args(Settings.model_fields[key].annotation)
        message += f".{suggest(str(error['input']), choices)}"
    return f"{key} = {error['input']!r:.200}: {message[0].lower()}{message[1:]}"
