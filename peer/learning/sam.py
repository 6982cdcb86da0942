"""Sharpness-aware minimization: the gradient at the worst point nearby. It wraps any update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from peer.wire.tensors import copy_all

LossNow = Callable[[], Tensor]


def gradients(loss: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [g.to_dense() for g in torch.autograd.grad(loss, weights, materialize_grads=True)]


def total_norm(tensors: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return norm


def same_randomness(device: torch.device) -> AbstractContextManager[None]:
    """What follows it draws the numbers that it would have drawn without it."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return nullcontext()  # where that matters, the replay fails its trial
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def sam_gradients(
    model: nn.Module, weights: list[Tensor], loss_now: LossNow, rho: float
) -> tuple[Tensor, list[Tensor]]:
    """The loss at w, and the gradient at w + ρ g′/‖g′‖.

    Both passes see the same dropout, and only the first leaves its mark on BatchNorm's statistics.
    """
    with same_randomness(weights[0].device) if rho else nullcontext():
        loss = loss_now()
        ascent = gradients(loss, weights)
    if rho == 0:
        return loss.detach(), ascent
    with restored([*weights, *model.buffers()]):
        _ascend(weights, ascent, rho)
        return loss.detach(), gradients(loss_now(), weights)


def cheap_sam_gradients(
    model: nn.Module,
    weights: list[Tensor],
    rough_loss: LossNow | None,
    loss_now: LossNow,
    rho: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """With g′ from a smaller batch. The loss and BatchNorm's statistics are the second pass's."""
    with restored(weights if rough_loss else []):
        if rough_loss:
            with restored(model.buffers()):
                ascent = gradients(rough_loss(), weights)
            _ascend(weights, ascent, rho)
        loss = loss_now()
        return loss.detach(), gradients(loss, weights)


@torch.no_grad()
def _ascend(weights: list[Tensor], g: list[Tensor], rho: float | Tensor) -> None:
    torch._foreach_add_(weights, torch._foreach_mul(g, rho / total_norm(g).clamp_min(1e-30)))


@contextmanager
def restored(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Copies them back, since subtracting the ascent would leave rounding errors in w."""
    tensors = list(tensors)
    copy_all(before := [torch.empty_like(tensor) for tensor in tensors], tensors)
    try:
        yield
    finally:
        copy_all(tensors, before)
