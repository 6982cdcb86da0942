"""A task file: tell three spiral arms apart. Try `rwpeer run examples/spirals.toml`."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset


def model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


def spirals(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (count,), generator=generator)
    radius = 0.5 + 2 * torch.rand(count, generator=generator)
    angle = 2 * radius + arm * 2 * torch.pi / 3 + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


def train_data(data: Path) -> TensorDataset:
    """A real task reads this host's own files from `data`."""
    return spirals(3000, seed=0)


def test_data(data: Path) -> TensorDataset:
    return spirals(1000, seed=1)
