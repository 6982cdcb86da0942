"""Photos as cameras and people leave them: any size, mode and orientation, among other files."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

# Pillow knows many more formats, and runs Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
# With those that it cannot read, so that they are named rather than passed over.
_SUFFIXES = ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .heic .heif .dng .jxl"
_HIDDEN = (".", "@eaDir", "__MACOSX", "$RECYCLE.BIN")
UNREADABLE = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)


def subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith(_HIDDEN))


def image_files(folder: Path) -> Iterator[str]:
    """At any depth, by their names. As text, since a million `Path`s take a gigabyte."""
    suffixes = tuple(_SUFFIXES.split())
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith(_HIDDEN):
                yield f"{parent}/{name}"


def opens(file: str) -> bool:
    """Reads the header alone."""
    try:
        Image.open(file, formats=_FORMATS).close()
    except UNREADABLE:
        return False
    return True


def square_of(file: str, side: int) -> Tensor:
    """The middle of the upright image, as side×side×3 bytes. Raises one of `UNREADABLE`."""
    with Image.open(file, formats=_FORMATS) as stored:
        stored.draft(
            "RGB", (side, side)
        )  # a JPEG decodes at an eighth of its size in far less time
        image = _as_rgb(ImageOps.exif_transpose(stored))
    return torch.from_numpy(np.array(ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
