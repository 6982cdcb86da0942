"""Fashion-MNIST with half of its classes twenty times rarer, in the test set too."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from peer.tasks import fashion_mnist
from peer.tasks.downloads import DOWNLOADS

model, prepare = fashion_mnist.model, fashion_mnist.prepare


def _thinned(dataset: TensorDataset) -> TensorDataset:
    labels = dataset.tensors[1]
    return TensorDataset(*dataset[(labels < 5) | (torch.arange(len(labels)) % 20 == 0)])


def train_data(data: Path) -> TensorDataset:
    return _thinned(fashion_mnist.train_data(DOWNLOADS))


def test_data(data: Path) -> TensorDataset:
    return _thinned(fashion_mnist.test_data(DOWNLOADS))
