"""How each parameter is updated and how fast, as read from the initial model."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peer.learning.algorithm import trainable

_VECTOR_RATE = 0.12
_HEAD_SPEED_UP = 1.5  # it has to grow, where the other matrices only turn
_PRETRAINED_RATE = 1 / 30
_MIN_SIDE_TO_JUDGE = 16
_NEW_BELOW_SPIKE, _TRAINED_FROM_SPIKE = 1.05, 1.3
_POWER_ITERATIONS = 12


class Role(NamedTuple):
    orthogonal: bool  # or else divided by a running root mean square
    rate: float  # a step's root mean square, per unit of learning rate
    decays: bool


def roles_of(model: nn.Module) -> list[Role]:
    """One for each trainable parameter."""
    modules = list(model.modules())
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    layers = [m for m in modules if any(w.dim() > 1 for w in m.parameters(recurse=False))]
    ends_in_head = layers and isinstance(layers[-1], nn.Linear | nn.modules.conv._ConvNd)
    head = layers[-1].weight if ends_in_head else None
    weights: list[Tensor] = list(model.parameters())
    spikes = {w: spike for w in weights if (spike := _spike(w)) is not None}
    pretrained = bool(spikes) and statistics.median(spikes.values()) > _TRAINED_FROM_SPIKE

    def role(weight: Tensor) -> Role:
        if weight.dim() < 2 or weight.is_complex() or not weight.numel():
            return Role(False, _VECTOR_RATE * (_PRETRAINED_RATE if pretrained else 1), False)
        inputs, rms = weight[0].numel(), _rms(weight)
        # A new head, or an adapter, on a pretrained model has everything to learn.
        is_new = not rms or spikes.get(weight, 0 if weight is head else math.inf) < _NEW_BELOW_SPIKE
        caution = _PRETRAINED_RATE if pretrained and not is_new else 1
        usual_size = (3 * inputs) ** -0.5  # PyTorch's
        if weight is head and weight not in tables:
            return Role(False, caution * _HEAD_SPEED_UP * usual_size, False)
        orthogonal = weight not in tables
        return Role(orthogonal, caution * (rms or usual_size), decays=orthogonal and not pretrained)

    return [role(weight) for weight in trainable(model)]


def _rms(weight: Tensor) -> float:
    return weight.detach().float().square().mean().sqrt().item()


def _spike(weight: Tensor) -> float | None:
    """The largest singular value, over that of a random matrix. Training raises it well above 1."""
    if weight.dim() < 2 or not weight.is_floating_point():
        return None
    matrix = weight.detach().flatten(1).float().cpu()
    if min(matrix.shape) < _MIN_SIDE_TO_JUDGE or not (
        rms := _rms(matrix := matrix - matrix.mean())
    ):
        return None
    direction = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0)
    return float((matrix @ direction).norm()) / (rms * sum(map(math.sqrt, matrix.shape)))
