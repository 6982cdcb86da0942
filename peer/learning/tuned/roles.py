"""How each parameter is updated and how fast, as read from the initial model."""

import math
import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peer.learning.algorithm import trainable
from peer.wire.tensors import upload

_VECTOR_RATE = 0.12
_HEAD_SPEED_UP = 1.5  # it has to grow, where the other matrices only turn
_LEAST_OF_USUAL_SIZE = 0.5  # weights that start tiny still have as far to go
_PRETRAINED_RATE, _PRETRAINED_KERNEL_RATE = 1 / 30, 1 / 10
_MIN_SIDE_TO_JUDGE = 16
_NEW_BELOW_SPIKE, _TRAINED_FROM_SPIKE = 1.05, 1.3
_POWER_ITERATIONS = 12


class Role(NamedTuple):
    orthogonal: bool  # or else divided by a running root mean square
    rate: float  # a step's root mean square, per unit of learning rate
    decays: bool = False
    grows: bool = False


@torch.no_grad()
def rates_at(parameters: list[tuple[Role, Tensor]], device: torch.device) -> Tensor:
    """A bias that has to reach unscaled targets speeds up as it grows."""
    if not parameters:
        return torch.zeros(0, device=device)
    rows = [(role.rate, role.grows / math.sqrt(max(1, w.numel()))) for role, w in parameters]
    rates, to_rms = upload(torch.tensor(rows, dtype=torch.float32), device).T
    norms = torch.stack(torch._foreach_norm([weight.float() for _, weight in parameters]))
    return torch.maximum(rates, _VECTOR_RATE * (norms * to_rms - 1))


def roles_of(model: nn.Module) -> list[Role]:
    """One for each trainable parameter."""
    modules = list(model.modules())
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    layers = [m for m in modules if any(w.dim() > 1 for w in m.parameters(recurse=False))]
    last, head = layers[-1] if layers else None, None
    if isinstance(last, nn.Linear | nn.modules.conv._ConvNd) and last.weight not in tables:
        head = last.weight
    pretrained = _pretrained(list(model.parameters()), head)

    def role(weight: Tensor) -> Role:
        if weight.dim() < 2 or weight.is_complex() or not weight.numel():
            is_new = weight not in pretrained
            return Role(False, _VECTOR_RATE * (1 if is_new else _PRETRAINED_RATE), grows=is_new)
        rms, usual_size = _rms(weight), (3 * weight[0].numel()) ** -0.5  # PyTorch's
        if weight in pretrained:
            # Orthogonalizing matrices this large would double an update's time.
            caution = _PRETRAINED_KERNEL_RATE if weight.dim() > 2 else _PRETRAINED_RATE
            return Role(False, caution * rms)
        if weight is head:
            return Role(False, _HEAD_SPEED_UP * usual_size, grows=True)
        size = max(rms, _LEAST_OF_USUAL_SIZE * usual_size)
        if weight in tables:
            return Role(False, size, grows=True)
        return Role(True, size, decays=not pretrained)

    return [role(weight) for weight in trainable(model)]


def _pretrained(weights: list[Tensor], head: Tensor | None) -> set[Tensor]:
    """A parameter that is too small to judge goes with the one before it, unless it is the head."""
    spikes = {weight: spike for weight in weights if (spike := _spike(weight)) is not None}
    if not spikes:
        return set()
    mostly = statistics.median(spikes.values()) > _TRAINED_FROM_SPIKE
    threshold = _NEW_BELOW_SPIKE if mostly else _TRAINED_FROM_SPIKE
    pretrained, spike = set(), next(iter(spikes.values()))
    for weight in weights:
        spike = spikes.get(weight, 0 if weight is head else spike)
        # An adapter starts at 0, and has everything to learn.
        if spike > threshold and (weight.dim() < 2 or weight.any()):
            pretrained.add(weight)
    return pretrained


def _rms(weight: Tensor) -> float:
    return weight.detach().abs().float().square().mean().sqrt().item()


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
