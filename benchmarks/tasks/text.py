"""Next-byte prediction on the Python documentation that comes with the interpreter."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

CONTEXT, WIDTH, SYMBOLS = 32, 64, 256


def documentation() -> str:
    return " ".join(" ".join(sorted(set(topics.values()))).split())


def _windows() -> Tensor:
    return torch.tensor(list(documentation().encode())).unfold(0, CONTEXT + 1, CONTEXT)


def train_data(data: Path) -> TensorDataset:
    return TensorDataset(_windows()[1000:])


def test_data(data: Path) -> TensorDataset:
    return TensorDataset(_windows()[:1000])


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    (text,) = batch
    return nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
