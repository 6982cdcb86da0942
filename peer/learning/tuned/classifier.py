"""Sees a task as a classifier from outside, through the model's output, whatever its loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peer.learning.algorithm import Site
from peer.learning.sam import restored
from peer.tasks.task import Batch, is_labelled


def classes_of(model: nn.Module, site: Site) -> int:
    """0 unless a batch is (input, class), and the model scores each class, or the second of two."""
    batch = site.batch(np.arange(site.batch_size))
    is_binary = _has_binary_labels(batch)
    if not (is_binary or is_labelled(batch)):
        return 0
    with torch.no_grad(), restored(model.buffers()), outputs_of(model) as outputs:
        site.loss(batch)
    match outputs:
        case [Tensor(shape=[rows] | [rows, 1])]:
            return 2 if is_binary and rows == len(batch[1]) else 0
        case [Tensor(shape=[rows, classes])] if is_labelled(batch) and rows == len(batch[1]):
            return int(classes)
    return 0


def gives_logits(model: nn.Module, site: Site, batch: Batch) -> bool:
    """Raises whatever the task's loss raises with the model in evaluation mode."""
    with evaluating(model):
        with torch.no_grad(), outputs_of(model) as seen:
            site.loss(batch)
        outputs = _widened(seen[0])
        # Made up, so that the answer is the same at every stage of the training.
        logits = (torch.arange(outputs.numel()).view(outputs.shape).sin() / 4 + 0.5).to(outputs)
        if _is_one_logit(outputs):
            slopes = [_slopes_per_error(model, site, batch, z) for z in (logits, 1 - logits)]
            return torch.allclose(slopes[0], slopes[1], rtol=1e-3, atol=0)
        if batch[1].max() >= outputs.shape[1]:
            return False
        if outputs.logsumexp(1).abs().max() < 0.05:  # log-probabilities
            return True
        shifted = logits + torch.linspace(0.1, 0.2, len(logits))[:, None].to(outputs)
        with torch.no_grad():
            before, after = (loss_for(model, site, batch, z) for z in (logits, shifted))
        return bool(torch.isclose(before, after, rtol=1e-4))


def loss_for(model: nn.Module, site: Site, batch: Batch, outputs: Tensor) -> Tensor:
    """The task's loss if the model gave these outputs, without the cost of running it."""
    forward, model.forward = model.forward, lambda *_, **__: outputs
    try:
        return site.loss(batch)
    finally:
        model.forward = forward


def labels_in(batch: Batch) -> Tensor:
    labels: Tensor = batch[1].flatten().long()
    return labels


def logits_in(outputs: Tensor) -> Tensor:
    """One for each class."""
    outputs = _widened(outputs)
    return F.pad(outputs.reshape(-1, 1), (1, 0)) if _is_one_logit(outputs) else outputs


def with_offsets(outputs: Tensor, offsets: Tensor) -> Tensor:
    """Log-probabilities stay log-probabilities."""
    outputs = _widened(outputs)
    if _is_one_logit(outputs):
        return outputs + (offsets[1] - offsets[0])
    return (outputs + offsets).log_softmax(1) + outputs.logsumexp(1, keepdim=True)


@contextmanager
def outputs_of(
    model: nn.Module, change: Callable[[Tensor], Tensor] = lambda outputs: outputs
) -> Iterator[list[Any]]:
    """Collects what the model returns, and gives its caller the changed outputs."""
    collected = []

    def hook(module: nn.Module, inputs: Any, outputs: Any) -> Any:
        collected.append(outputs)
        return change(outputs)

    with model.register_forward_hook(hook):
        yield collected


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _slopes_per_error(model: nn.Module, site: Site, batch: Batch, logits: Tensor) -> Tensor:
    """Binary cross-entropy's, weighted or not, are the same for all logits."""
    logits = logits.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(loss_for(model, site, batch, logits), logits)
    return slopes.flatten() / (logits.flatten().sigmoid() - labels_in(batch))


def _has_binary_labels(batch: Batch) -> bool:
    match batch:
        case [_, Tensor(shape=[_] | [_, 1]) as labels]:
            return bool(((labels == 0) | (labels == 1)).all())
    return False


def _is_one_logit(outputs: Tensor) -> bool:
    return outputs.numel() == len(outputs)


def _widened(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))
