"""The settings of a run: one model for RUN.toml, the flags and peer.toml."""

import math
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from peer.catalog import (
    ALGORITHMS,
    ROUND_ALGORITHMS,
    TASKS,
    TUNED,
    WALK_ALGORITHMS,
    defaults_for,
    models_of,
    refuse_unused,
)
from peer.errors import UserError, suggest
from peer.protocol.values import Rules

MAX_PEERS = 4096
MAX_IMAGE_SIZE = 4096
SURVEYED_TASKS = ("images", "table")  # their model depends on what the hosts hold
BUILT_IN_TASKS = tuple(TASKS)
DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}
NAMED_WEIGHTS = ("imagenet", "none")
BUILT_IN_TOPOLOGIES = ("ring", "expander", "exponential", "chord", "complete")
NAMES_OR_PATHS = {
    "task": BUILT_IN_TASKS,
    "algorithm": tuple(ALGORITHMS),
    "topology": BUILT_IN_TOPOLOGIES,
    "weights": NAMED_WEIGHTS,
    "data": (),
}
CODE_SETTINGS = ("task", "algorithm")  # a name, or a Python file
HOSTS_OWN = (
    *("data", "weights", "decimal_mark", "start_timeout_s"),
    *("precision", "device", "threads", "workers", "cuda_graphs"),
)
_LEAST_VISITS = 1.5  # per peer
_PARTITIONS = {"uniform": None, "none": None, "dirichlet": (1e-3, 1e6), "similarity": (0, 100)}
_COMPRESSORS = {"none": None, "top-k": (1e-9, 1), "quantize": (2, 16), "powersgd": (1, 1024)}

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
    validation: bool = Field(False, description="Test on the holdout, not the test data: to tune.")

    label: str | None = Field(None, description="The column to predict.")
    objective: Literal["auto", "classification", "regression"] = Field(
        "auto", description="classification, regression, or auto: by the label's values."
    )
    categorical: tuple[str, ...] = Field((), description="Columns whose numbers are only names.")
    ignore: tuple[str, ...] = Field((), description="Columns to leave out.")
    decimal_mark: Literal["auto", "point", "comma"] = Field("auto", description="As in 1.5 or 1,5.")

    model: str = Field(
        "resnet18",
        description="One of torchvision's. For CIFAR: resnet8, resnet20, ... "
        "For fashion-mnist and emnist: cnn or logistic.",
    )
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

    algorithm: str = Field(
        TUNED,
        description=f"{', '.join(WALK_ALGORITHMS)}, or a file (.py). In `simulate` also "
        f"{', '.join(ROUND_ALGORITHMS)}. Each brings its own defaults.",
    )
    updates: Count = Field(
        4000, description="The run's length (600 for digits, 1,000 for images and table)."
    )
    local_steps: Count = Field(
        16, description="K: updates per visit, on average. Fewer in a short run."
    )
    rho: float = Field(0.05, ge=0, description="The radius of SAM's ascent.")
    learning_rate: Positive = Field(0.038, description="The step, relative to the weights' size.")
    damping: Positive = Field(1e-5, description="delta, added to v under the root.")
    second_moment: Literal["sum", "average"] = Field(
        "sum", description="v as a sum of squared gradients, or Adam's average."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="theta: how much of m an update keeps.")
    moment_bits: int | None = Field(None, ge=2, le=24, description="Quantize a v that travels.")
    options: dict[str, int | float] = Field({}, description="For your own algorithm: a=1,b=0.5.")
    batch_size: Count = Field(128, description="Samples per update (32 for digits and images).")
    seed: int = Field(0, ge=0, lt=2**32, description="Fixes the model, data, graph and walk.")
    evaluations: int = Field(10, ge=1, description="How often the model is tested.")
    codec: Literal["none", "delta"] = Field(
        "delta", description="none sends the exact weights, delta their rounded change."
    )
    coarseness: float = Field(
        1.5, gt=0, le=10, description="delta's rounding step, in units of a visit's change."
    )

    optimizer: Literal["sgd", "momentum", "adam"] = Field("sgd", description="The clients' update.")
    weight_decay: float = Field(0, ge=0, description="Adds that many times w to each gradient.")
    schedule: Literal["constant", "steps"] = Field(
        "constant", description="steps warms up, and takes a tenth at 50% and 75% of the run."
    )
    clients: Count | None = Field(None, description="How many take part in a round: 4, or all.")
    last_local_steps: Count | None = Field(None, description="K at the end, if it is to change.")
    server_learning_rate: Positive = Field(1, description="Scales the clients' mean change.")
    compressor: str = Field("none", description="top-k:SHARE, quantize:BITS or powersgd:RANK.")
    mixing: Literal["static", "one-peer"] = Field("static", description="gossip's W.")
    consensus_step: float = Field(0.3, gt=0, le=1, description="choco's gamma.")
    buffer_size: Count = Field(10, description="The changes that fedbuff applies at once.")
    pace_spread: float = Field(0.5, ge=0, le=10, description="fedbuff: sigma of the log of speed.")
    target_accuracy: float | None = Field(
        None, gt=0, le=1, description="End there. Every round is then tested."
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
                elif key == "options":
                    pairs = (pair.partition("=") for pair in value.split(",") if pair.strip())
                    value = {name.strip(): number for name, _, number in pairs}
                elif key in ("categorical", "ignore"):
                    value = [name.strip() for name in value.split(",") if name.strip()]
            elif isinstance(value, bool) and field and field.annotation is not bool:
                raise ValueError(f"'{key}' cannot be true or false")
            values[key] = value
        return defaults_for(values) | values

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        values, fields = dict(self), type(self).model_fields
        defaults = defaults_for(values)
        # A stored run lists every setting, so a default may stand for one that was never given.
        refuse_unused(
            (k for k in values if values[k] != defaults.get(k, fields[k].default)), values
        )
        if (models := models_of(self.task)) and self.model not in models:
            raise ValueError(f"The models of {self.task} are {', '.join(models)}.")
        if self.validation and self.holdout == 0:
            raise ValueError("`validation` tests on the holdout, so `holdout` cannot be 0.")
        if self.task in SURVEYED_TASKS and self.data is None:
            raise ValueError(
                f"The task {self.task} needs `data`: a CSV file, or a folder of images."
            )
        if self.task == "table" and self.label is None:
            raise ValueError("The task table needs `label`: the column to predict.")
        return self

    @field_validator(*CODE_SETTINGS)
    @classmethod
    def _known_code(cls, name: str, about: ValidationInfo) -> str:
        known = NAMES_OR_PATHS[str(about.field_name)]
        if name not in known and not name.endswith(".py"):
            raise ValueError(f"use {', '.join(known)} or a .py file.{suggest(name, known)}")
        return name

    @field_validator("partition")
    @classmethod
    def _known_partition(cls, partition: str) -> str:
        usage = "uniform, dirichlet:ALPHA, similarity:PERCENT or none"
        return _kind_and_number(partition, _PARTITIONS, usage)

    @field_validator("compressor")
    @classmethod
    def _known_compressor(cls, compressor: str) -> str:
        usage = "top-k:SHARE, quantize:BITS, powersgd:RANK or none"
        compressor = _kind_and_number(compressor, _COMPRESSORS, usage)
        if "." in compressor and not compressor.startswith("top-k"):
            raise ValueError("bits and ranks are whole numbers")
        return compressor

    @property
    def in_rounds(self) -> bool:
        return self.algorithm in ROUND_ALGORITHMS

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
        for key in CODE_SETTINGS:
            if (name := getattr(sent, key)) not in (getattr(self, key), PurePath(name).name):
                raise UserError(f"the {key} {name!r:.80} is no file of the peer's own folder")
        if "weights" in imposed and sent.weights not in NAMED_WEIGHTS:
            raise UserError("`weights` names a file")
        own = {key: getattr(self, key) for key in HOSTS_OWN if key not in imposed}
        return sent.model_copy(update=own)

    def with_data_for(self, task: str) -> Self:
        """A built-in data set is not to be found where another task's data is."""
        is_elsewhere = self.task in TASKS and self.task not in (task, *SURVEYED_TASKS)
        return self.model_copy(update={"data": None}) if is_elsewhere else self


def _kind_and_number(
    text: str, ranges: Mapping[str, tuple[float, float] | None], usage: str
) -> str:
    kind, _, argument = text.lower().replace(" ", "").partition(":")
    if kind not in ranges or (argument and not ranges[kind]):
        raise ValueError(f"use {usage}.{suggest(kind, ranges)}")
    if (bounds := ranges[kind]) is None:
        return kind
    try:
        number = float(argument.removesuffix("%") if kind == "similarity" else argument)
    except ValueError:
        number = math.nan
    if not bounds[0] <= number <= bounds[1]:
        low, high = bounds
        raise ValueError(f"'{kind}:' has to be followed by a number from {low:g} to {high:g}")
    return f"{kind}:{number:g}"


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
