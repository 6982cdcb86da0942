"""Images of 28×28 grey pixels in IDX files, as MNIST's kin come, and two models for them."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from peer.errors import UserError

_SIDE = 28
_UNSIGNED_BYTES = 0x800  # an IDX file's first word, less its number of dimensions


def model(name: str = "cnn", *, classes: int) -> nn.Module:
    """Takes N×1×28×28 images, as the task's `prepare` gives them."""
    if name == "logistic":
        return nn.Sequential(nn.Flatten(), nn.Linear(_SIDE * _SIDE, classes))
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, classes),
    )


def load(data: Path, title: str, stem: str, classes: int) -> TensorDataset:
    """`data` has the files, or the folder in which torchvision keeps them."""
    images = _read_idx(data, title, f"{stem}-images-idx3-ubyte", (_SIDE, _SIDE))
    labels = _read_idx(data, title, f"{stem}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or (labels >= classes).any():
        raise UserError(f"The data in {data} is damaged: the {stem} labels do not fit the images.")
    return TensorDataset(images.unsqueeze(1), labels.long())


def _read_idx(data: Path, title: str, name: str, sample_shape: tuple[int, ...]) -> Tensor:
    folders = (data, data / "raw", data / title.replace("-", "") / "raw")
    files = (folder / (name + suffix) for folder in folders for suffix in (".gz", ""))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        raise UserError(f"{title} is missing: {data} has no {name}.gz.")
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix else file.read_bytes()
        header = struct.Struct(f">{2 + len(sample_shape)}I")
        kind, count, *shape = header.unpack_from(content)
        if kind != _UNSIGNED_BYTES + 1 + len(sample_shape) or tuple(shape) != sample_shape:
            raise ValueError(f"its header is not {title}'s")
        values = np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{file} is damaged: {error}.") from None
    return torch.tensor(values)
