"""A model of 1, 45 or 500 MB, for timing hops."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from peer.tasks.resnet import ResNet

SIZE_VARIABLE = "MODEL_MB"


def model() -> nn.Module:
    if (size_mb := int(os.environ[SIZE_VARIABLE])) == 1:
        return ResNet(20, 10)
    width = round((size_mb * 10**6 / 4 / 60) ** 0.5)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(60)))


def train_data(data: Path) -> TensorDataset:
    return TensorDataset(torch.zeros(2, 1))


def loss(model: nn.Module, batch: object) -> Tensor:
    return next(model.parameters()).sum()
