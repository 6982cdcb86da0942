"""EMNIST's balanced split (Cohen et al., 2017): handwritten digits and letters, in 47 classes."""

from functools import partial
from pathlib import Path

from torch import Tensor
from torch.utils.data import TensorDataset

from peer.tasks import grey_images
from peer.tasks.downloads import DOWNLOADS, download

_CLASSES = 47


def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
    """To upright images from 0 to 1: the files hold them transposed."""
    images, labels = batch
    return [images.mT.contiguous() / 255, labels]


def _load(data: Path, part: str) -> TensorDataset:
    if data == DOWNLOADS:
        from torchvision.datasets import EMNIST

        download("EMNIST", data, lambda: EMNIST(data, "balanced", train=False, download=True))
    return grey_images.load(data, "EMNIST", f"emnist-balanced-{part}", _CLASSES)


model = partial(grey_images.model, classes=_CLASSES)
train_data, test_data = partial(_load, part="train"), partial(_load, part="test")
