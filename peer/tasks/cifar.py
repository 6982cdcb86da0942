"""CIFAR's images (Krizhevsky, 2009), from torchvision's files or folders, and their batches."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from peer.errors import UserError
from peer.tasks.downloads import DOWNLOADS, download
from peer.tasks.pixels import standardized

_SIDE = 32
_SHIFT = 4
_MEAN, _DEVIATION = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
    """From N×32×32×3 bytes to the model's input; in training, cropped and flipped at random."""
    pixels, labels = batch
    if training:
        pixels = _crop_and_flip(pixels)
    return [standardized(pixels, _MEAN, _DEVIATION), labels]


def _crop_and_flip(pixels: Tensor) -> Tensor:
    count, device = len(pixels), pixels.device
    padded = F.pad(pixels, (0, 0, _SHIFT, _SHIFT, _SHIFT, _SHIFT))
    corners = torch.randint(2 * _SHIFT + 1, (2, count, 1), device=device)
    rows, columns = corners + torch.arange(_SIDE, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    samples = torch.arange(count, device=device)
    return padded[samples[:, None, None], rows[:, :, None], columns[:, None, :]]


def load(data: Path, classes: int, part: str) -> TensorDataset:
    """`part` is train or test."""
    if data != DOWNLOADS and ((data / "train").is_dir() or (data / "test").is_dir()):
        return _from_folders(data, classes, part)
    from torchvision.datasets import CIFAR10, CIFAR100  # slow to import

    source = CIFAR10 if classes == 10 else CIFAR100
    if data == DOWNLOADS:
        download(f"CIFAR-{classes}", data, lambda: source(data, train=False, download=True))
    root = data.parent if data.name == source.base_folder else data
    if not (root / source.base_folder).is_dir():
        raise UserError(
            f"CIFAR-{classes} is missing: {data} has neither {source.base_folder}/ nor "
            "train/CLASS/ and test/CLASS/ folders. If it is an archive, unpack it."
        )
    try:
        # torchvision opens only files that have the published checksums.
        loaded = source(root, train=part == "train")
    except RuntimeError:
        raise UserError(
            f"{root / source.base_folder} is damaged: a file is missing or fails its checksum."
        ) from None
    return TensorDataset(torch.from_numpy(loaded.data).contiguous(), torch.tensor(loaded.targets))


def _class_names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("[!._]*") if path.is_dir())


def _from_folders(data: Path, classes: int, part: str) -> TensorDataset:
    names = _class_names(data / part)
    if len(names) != classes:
        raise UserError(f"{data / part} has {len(names)} class folders, not {classes}.")
    if names != _class_names(data / "train"):
        raise UserError(f"The class folders in {data / part} are not those in {data / 'train'}.")
    files = [
        (file, label)
        for label, name in enumerate(names)
        for file in sorted((data / part / name).glob("[!.]*"), key=str)
        if file.suffix.lower() in _IMAGE_SUFFIXES
    ]
    pixels = np.empty((len(files), _SIDE, _SIDE, 3), np.uint8)
    for index, (file, _) in enumerate(files):
        try:
            with Image.open(file) as image:
                if image.size != (_SIDE, _SIDE):
                    raise UserError(f"{file} has {image.width}×{image.height} pixels, not 32×32.")
                pixels[index] = np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(f"{file} is damaged: {error}.") from None
    return TensorDataset(torch.from_numpy(pixels), torch.tensor([label for _, label in files]))
