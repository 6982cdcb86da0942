"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

from functools import partial
from pathlib import Path

from torch import Tensor
from torch.utils.data import TensorDataset

from peer.tasks import grey_images
from peer.tasks.downloads import DOWNLOADS, download

DEBIAN_PACKAGE = Path("/usr/share/datasets/fashion-mnist")
_MEAN, _DEVIATION = 72.9, 90.0
_CLASSES = 10


def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
    images, labels = batch
    return [(images.float() - _MEAN) / _DEVIATION, labels]


def _load(data: Path, part: str) -> TensorDataset:
    if data == DOWNLOADS and DEBIAN_PACKAGE.is_dir():
        data = DEBIAN_PACKAGE
    elif data == DOWNLOADS:
        from torchvision.datasets import FashionMNIST

        download("Fashion-MNIST", data, lambda: FashionMNIST(data, download=True))
    return grey_images.load(data, "Fashion-MNIST", part, _CLASSES)


model = partial(grey_images.model, classes=_CLASSES)
train_data, test_data = partial(_load, part="train"), partial(_load, part="t10k")
