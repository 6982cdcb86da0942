"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), with a small convolutional network."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from peer.errors import UserError
from peer.tasks.downloads import DOWNLOADS, download

DEBIAN_PACKAGE = Path("/usr/share/datasets/fashion-mnist")
_MEAN, _DEVIATION = 72.9, 90.0
_CLASSES = 10
_UNSIGNED_BYTES = 0x800  # an IDX file's first word, less its number of dimensions


def model() -> nn.Module:
    """Takes N×1×28×28 images, as `prepare` gives them."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, _CLASSES),
    )


def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
    images, labels = batch
    return [(images.float() - _MEAN) / _DEVIATION, labels]


def train_data(data: Path) -> TensorDataset:
    return _load(data, "train")


def test_data(data: Path) -> TensorDataset:
    return _load(data, "t10k")


def _load(data: Path, part: str) -> TensorDataset:
    if data == DOWNLOADS and DEBIAN_PACKAGE.is_dir():
        data = DEBIAN_PACKAGE
    elif data == DOWNLOADS:
        from torchvision.datasets import FashionMNIST

        download("Fashion-MNIST", data, lambda: FashionMNIST(data, download=True))
    images = _read_idx(data, f"{part}-images-idx3-ubyte", (28, 28))
    labels = _read_idx(data, f"{part}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or (labels >= _CLASSES).any():
        raise UserError(f"The data in {data} is damaged: the {part} labels do not fit the images.")
    return TensorDataset(images.unsqueeze(1), labels.long())


def _read_idx(data: Path, name: str, sample_shape: tuple[int, ...]) -> Tensor:
    folders = (data, data / "raw", data / "FashionMNIST" / "raw")
    files = (folder / (name + suffix) for folder in folders for suffix in (".gz", ""))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        raise UserError(f"Fashion-MNIST is missing: {data} has no {name}.gz.")
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix else file.read_bytes()
        header = struct.Struct(f">{2 + len(sample_shape)}I")
        kind, count, *shape = header.unpack_from(content)
        if kind != _UNSIGNED_BYTES + 1 + len(sample_shape) or tuple(shape) != sample_shape:
            raise ValueError("its header is not Fashion-MNIST's")
        values = np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{file} is damaged: {error}.") from None
    return torch.tensor(values)
