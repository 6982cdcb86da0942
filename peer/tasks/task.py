"""A task: a module with the functions of docs/tasks.md. The built-in ones are no different."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from peer.errors import UserError
from peer.settings import BUILT_IN_TASKS
from peer.tasks.downloads import DOWNLOADS

Batch = Any


class Task:
    def __init__(self, name: str, data: str | None, base: Path = Path()) -> None:
        """Relative paths start at `base`."""
        self.file = None if name in BUILT_IN_TASKS else (base / name).absolute()
        if data is None:
            self._data = self.file.parent if self.file else DOWNLOADS
        elif not (path := base / Path(data).expanduser()).exists():
            raise UserError(f"The data is missing: {path} does not exist.")
        else:
            self._data = path
        if self.file is None:
            self._module = importlib.import_module(built_in_module(name))
        else:
            self._module = self._import(self.file)
        for function in ("model", "train_data"):
            if not callable(getattr(self._module, function, None)):
                raise UserError(f"{self.file} has to define a function {function}().")

    def model(self) -> nn.Module:
        with self._blamed():
            model = self._module.model()
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.file}: model() returned {type(model).__name__}, not a Module.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError(f"{self.file}: the model has no parameter to train.")
        for name, value in model.state_dict().items():
            if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_sparse:
                raise UserError(f"{self.file}: the model's '{name}' is not a dense, filled tensor.")
        return model

    def dataset(self, function: str) -> Dataset[Any] | None:
        """From `train_data` or `test_data`; None if the task has no such function."""
        if not hasattr(self._module, function):
            return None
        with self._blamed():
            dataset: Dataset[Any] = getattr(self._module, function)(self._data)
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | tuple) or not indexed:
            raise UserError(
                f"{self.file}: {function}() has to return a Dataset with a length and an index, "
                f"such as a TensorDataset, not {type(dataset).__name__}."
            )
        return dataset

    def prepare(self, batch: Batch, training: bool) -> Batch:
        return self._module.prepare(batch, training) if hasattr(self._module, "prepare") else batch

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if hasattr(self._module, "loss"):
            loss: Tensor = self._module.loss(model, batch)
            return loss
        inputs, labels = batch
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
        """The error, with the line of the task file that it came through."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.file)]
        place = f" ({self.file.name}, line {lines[-1]})" if self.file and lines else ""
        return f"{type(error).__name__}: {error}{place}"

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.file is None:
                raise
            raise UserError(f"The task file failed. {self.describe(error)}") from None

    def _import(self, file: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location("rwpeer_task", file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise UserError(f"The task file {file} does not exist.")
        sys.path.append(str(file.parent))  # for the modules beside it
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._blamed():
            spec.loader.exec_module(module)
        return module


def built_in_module(name: str) -> str:
    return f"peer.tasks.{name.replace('-', '_')}"


def is_labelled(batch: Batch) -> bool:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        return False
    return torch.is_tensor(batch[1]) and batch[1].dim() == 1 and not batch[1].is_floating_point()


def _cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(outputs, labels if labels.is_floating_point() else labels.long())
