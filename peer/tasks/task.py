"""A task: a module with the functions of docs/tasks.md. The built-in ones are no different."""

import copy
import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

from peer.catalog import models_of
from peer.errors import UserError
from peer.settings import BUILT_IN_TASKS, SURVEYED_TASKS, Settings
from peer.tasks.downloads import DOWNLOADS
from peer.tasks.names import MAX_CLASSES, listed
from peer.tasks.starting_weights import schema_in
from peer.tasks.surveyed import Surveyed

Batch = Any
_OURS = Path(__file__).parents[1]


class Task:
    def __init__(self, settings: Settings, base: Path = Path(), start: Path | None = None) -> None:
        """Relative paths start at `base`. `start` is a safetensors file for the initial model."""
        self.start, self.start_schema = start, b""
        if start and settings.task in SURVEYED_TASKS:
            self.start_schema = schema_in(start, settings)
            if settings.task == "images":  # without a schema, the file is a backbone
                weights = "none" if self.start_schema else str(start.absolute())
                settings = settings.model_copy(update={"weights": weights})
            self.start = start if self.start_schema else None
        name, data = settings.task, settings.data
        self.file = None if name in BUILT_IN_TASKS else (base / name).absolute()
        algorithm = (base / settings.algorithm).absolute()
        self._algorithm_file = algorithm if algorithm.suffix == ".py" else None
        self._users_files = [file for file in (self.file, self._algorithm_file) if file]
        # The user's own. It is imported here, where errors are traced to the user's files.
        self.algorithm = self._import(algorithm, "algorithm") if self._algorithm_file else None
        self._model_choice = [settings.model] if models_of(name) else []
        self.surveyed: Surveyed | None = None
        self._classes: list[str] = []
        if data is None and name in SURVEYED_TASKS:
            raise UserError(f"The task {name} needs `data`, and this host's peer.toml has none.")
        if data is None:
            self._data = self.file.parent if self.file else DOWNLOADS
        elif not (path := base / Path(data).expanduser()).exists():
            raise UserError(f"The data is missing: {path} does not exist.")
        else:
            self._data = path
        self._module: ModuleType | SimpleNamespace = SimpleNamespace()
        if name in SURVEYED_TASKS:
            self.surveyed = _surveyed(settings, self._data, base)
            self.has_test_data = self.surveyed.test is not None
            return
        self._module = (
            self._import(self.file, "task")
            if self.file
            else importlib.import_module(built_in_module(name))
        )
        self.has_test_data = hasattr(self._module, "test_data")
        for function in ("model", "train_data"):
            if not callable(getattr(self._module, function, None)):
                raise UserError(f"{self.file} has to define a function {function}().")

    def bound(self, schema: bytes) -> Task:
        """With the model and the batches that the schema calls for."""
        if self.surveyed is None:
            return self
        task = copy.copy(self)
        task._module = self.surveyed.functions(schema)
        return task

    def schema_of_classes(self) -> bytes:
        """Of training data that numbers its own classes, as torchvision's ImageFolder does."""
        return json.dumps({"classes": self._classes}).encode() if self._classes else b""

    def mismatch(self, schema: bytes, own: bytes) -> str:
        """Why this host's data does not fit a model with that schema, if so."""
        if self.surveyed:
            return self.surveyed.mismatch(schema or own)
        if not schema or not own or schema == own:
            return ""
        theirs = json.loads(schema)["classes"]
        odd = sorted(set(theirs) ^ set(self._classes))
        how = f"differ from the model's in {listed(odd)}" if odd else "are in another order"
        return f"the classes of its data set {how}, so its class numbers mean something else"

    def model(self) -> nn.Module:
        with self._blamed():
            model = self._module.model(*self._model_choice)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.file}: model() returned {type(model).__name__}, not a Module.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError(f"{self.file}: the model has no parameter to train.")
        return model

    def dataset(self, function: Literal["train_data", "test_data"]) -> Dataset[Any]:
        if self.surveyed:
            own = self.surveyed.train if function == "train_data" else self.surveyed.test
            assert own is not None
            return own
        with self._blamed():
            dataset: Dataset[Any] = getattr(self._module, function)(self._data)
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | tuple) or not indexed:
            raise UserError(
                f"{self.file}: {function}() has to return a Dataset with a length and an index, "
                f"such as a TensorDataset, not {type(dataset).__name__}."
            )
        if function == "train_data":
            self._classes = _classes_of(dataset)
        return dataset

    @property
    def collate(self) -> Callable[[list[Any]], Batch]:
        return getattr(self._module, "collate", default_collate)

    def prepare(self, batch: Batch, training: bool) -> Batch:
        return self._module.prepare(batch, training) if hasattr(self._module, "prepare") else batch

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if hasattr(self._module, "loss"):
            loss: Tensor = self._module.loss(model, batch)
            return loss
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise UserError("a batch is not (input, label), so the task needs loss(model, batch)")
        inputs, labels = batch
        if labels.is_floating_point() and labels[0].numel() == 1:
            raise UserError(
                "the labels are not whole numbers, so the task needs loss(model, batch)"
            )
        return _cross_entropy(model(inputs), labels)

    def measure(self, model: nn.Module, batch: Batch) -> dict[str, float]:
        """The loss and the metrics, as means over the batch."""
        own_loss, own_metrics = hasattr(self._module, "loss"), hasattr(self._module, "metrics")
        outputs = None
        if not own_metrics and is_labelled(batch):
            # A task's own loss may feed the model in its own way; then there is no accuracy.
            with suppress(*([Exception] if own_loss else [])):
                outputs = model(batch[0])
        if own_loss or outputs is None:
            figures = {"loss": self.loss(model, batch)}
        else:
            figures = {"loss": _cross_entropy(outputs, batch[1])}
        if own_metrics:
            figures |= self._module.metrics(model, batch)
        elif isinstance(outputs, Tensor) and outputs.dim() == 2 and outputs.shape[1] > 1:
            figures["accuracy"] = (outputs.argmax(1) == batch[1]).double().mean()
        return {name: float(value) for name, value in figures.items()}

    def describe(self, error: BaseException) -> str:
        """The error, with the line of the user's file that it came through."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename) in self._users_files]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        return f"{type(error).__name__}: {error}{place}"

    def traceback(self, error: BaseException) -> str:
        """From the first frame in the user's code, on lines of its own; or nothing."""
        start = error.__traceback__
        while start and not self._is_users(start.tb_frame.f_code.co_filename):
            start = start.tb_next
        if start is None and not isinstance(error, SyntaxError):
            return ""
        return "\n" + "".join(traceback.format_exception(type(error), error, start)).rstrip()

    def _is_users(self, filename: str) -> bool:
        """The task file, or a module beside it that is no installed library."""
        if "site-packages" in filename or Path(filename).is_relative_to(_OURS):
            return False
        return any(Path(filename).is_relative_to(file.parent) for file in self._users_files)

    @contextmanager
    def _blamed(self, kind: str = "task") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.file is None and kind == "task":
                raise
            raise UserError(
                f"The {kind} file failed. {self.describe(error)}{self.traceback(error)}"
            ) from None

    def _import(self, file: Path, kind: str) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"rwpeer_{kind}", file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise UserError(f"The {kind} file {file} does not exist.")
        sys.path.append(str(file.parent))  # for the modules beside it
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._blamed(kind):
            spec.loader.exec_module(module)
        return module


def _surveyed(settings: Settings, data: Path, base: Path) -> Surveyed:
    """Their libraries are slow to import."""
    if settings.task == "table":
        from peer.tasks.table import Table

        return Table(data, settings)
    from peer.tasks.images import Images

    return Images(data, settings, base)


def _classes_of(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        return _classes_of(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    is_list = isinstance(classes, list | tuple) and len(classes) <= MAX_CLASSES
    return list(map(str, classes or ())) if is_list and len(dataset) else []


def built_in_module(name: str) -> str:
    return f"peer.tasks.{name.replace('-', '_')}"


def is_labelled(batch: Batch) -> bool:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        return False
    return torch.is_tensor(batch[1]) and batch[1].dim() == 1 and not batch[1].is_floating_point()


def _cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(outputs, labels if labels.is_floating_point() else labels.long())
