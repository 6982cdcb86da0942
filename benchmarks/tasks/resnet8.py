"""CIFAR-10 with ResNet-8, for searching: it tests on 5,000 held-out training images."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from torch.utils.data import TensorDataset

from peer.tasks import cifar
from peer.tasks.resnet import ResNet

_HELD_OUT = 5000

model = partial(ResNet, depth=8, classes=10)
prepare = cifar.prepare


@cache
def _shuffled(data: Path) -> TensorDataset:
    images = cifar.load(data, classes=10, part="train")
    return TensorDataset(*images[np.random.default_rng(0).permutation(len(images))])


def train_data(data: Path) -> TensorDataset:
    return TensorDataset(*_shuffled(data)[_HELD_OUT:])


def test_data(data: Path) -> TensorDataset:
    return TensorDataset(*_shuffled(data)[:_HELD_OUT])
