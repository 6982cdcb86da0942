"""From images' bytes to a model's input."""

from functools import cache

import torch
from torch import Tensor

Colour = tuple[float, float, float]


def standardized(pixels: Tensor, mean: Colour, deviation: Colour, unit: int = 1) -> Tensor:
    """From N×H×W×3 bytes to N×3×H×W. The statistics count in `unit` levels of a byte."""
    row_mean, row_deviation = _of_a_row(mean, deviation, unit, pixels.shape[2], pixels.device)
    rows = pixels.flatten(2).float().sub_(row_mean).div_(row_deviation)
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


@cache
def _of_a_row(
    mean: Colour, deviation: Colour, unit: int, width: int, device: torch.device
) -> Tensor:
    """Three values at a time would leave the processor's vectors empty."""
    return unit * torch.tensor([mean * width, deviation * width], device=device)
