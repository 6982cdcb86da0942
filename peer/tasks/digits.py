"""scikit-learn's 1,797 handwritten digits of 8×8 pixels, a fifth of them held out."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

_TEST_SAMPLES = 360


def model() -> nn.Module:
    """Takes N×1×8×8 pixels from 0 to 1."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def _part(part: slice) -> TensorDataset:
    from sklearn.datasets import load_digits  # a second that users of `model` need not spend

    pixels, labels = load_digits(return_X_y=True)
    chosen = np.random.RandomState(0).permutation(len(labels))[part]
    images = torch.tensor(pixels[chosen] / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    return TensorDataset(images, torch.tensor(labels[chosen]))


def train_data(data: Path) -> TensorDataset:
    return _part(slice(_TEST_SAMPLES, None))


def test_data(data: Path) -> TensorDataset:
    return _part(slice(_TEST_SAMPLES))
