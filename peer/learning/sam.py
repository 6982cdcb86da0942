"""Sharpness-aware minimization: the gradient at the worst point nearby. It wraps any update."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [g.to_dense() for g in torch.autograd.grad(loss, weights, materialize_grads=True)]


def sam_gradients(
    model: nn.Module, weights: list[Tensor], loss_now: Callable[[], Tensor], rho: float
) -> tuple[Tensor, list[Tensor]]:
    """The loss at w, and the gradient at w + ρ g′/‖g′‖.

    Both passes see the same dropout, and only the first leaves its mark on BatchNorm's statistics.
    """
    device = weights[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=rho > 0):
        loss = loss_now()
        ascent = gradients(loss, weights)
    if rho == 0:
        return loss.detach(), ascent
    with torch.no_grad():
        before = [tensor.clone() for tensor in (*weights, *model.buffers())]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(ascent)))
        torch._foreach_add_(weights, torch._foreach_mul(ascent, rho / norm.clamp_min(1e-30)))
    descent = gradients(loss_now(), weights)
    with torch.no_grad():
        # Copied back, since subtracting the ascent would leave rounding errors in w.
        torch._foreach_copy_([*weights, *model.buffers()], before)
    return loss.detach(), descent
