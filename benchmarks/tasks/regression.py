"""An MLP on Friedman's first regression problem, with targets that nobody has scaled."""

from pathlib import Path

import torch
from sklearn.datasets import make_friedman1
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(10, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    )


def _samples(count: int, seed: int) -> TensorDataset:
    arrays = make_friedman1(count, noise=0.1, random_state=seed)
    return TensorDataset(*(torch.tensor(array, dtype=torch.float32) for array in arrays))


def train_data(data: Path) -> TensorDataset:
    return _samples(20_000, seed=0)


def test_data(data: Path) -> TensorDataset:
    return _samples(2000, seed=1)


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]).squeeze(1), batch[1])
