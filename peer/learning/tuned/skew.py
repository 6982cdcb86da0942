"""Keeps a peer that holds few of the classes from overwriting what the others have taught.

All of it works through a hook on the model's output, so a task's own loss is served too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peer.learning.algorithm import Site
from peer.learning.tuned.batch_norms import BatchNorms
from peer.tasks.task import Batch, is_labelled

_SKEWED_FROM_NATS = 0.05
_PSEUDO_COUNT = 0.5
_STRENGTHS = torch.linspace(0, 1.5, 16)
_UNDERSHOOT = 0.1
_DISTILLATION_WEIGHT, _TEMPERATURE = 0.15, 3.0


def classes_of(model: nn.Module, site: Site) -> int:
    """0 unless batches are (input, class number), and the loss takes the model's output as logits.

    Such a loss is blind to a constant added to a sample's outputs, or gets log-probabilities.
    """
    batch = site.batch(np.arange(site.batch_size))
    if not is_labelled(batch):
        return 0
    with torch.no_grad(), _evaluating(model):
        with _outputs_of(model) as outputs:
            site.loss(batch)
        shape = list(outputs[0].shape) if len(outputs) == 1 and torch.is_tensor(outputs[0]) else []
        if len(shape) != 2 or shape[0] != len(batch[1]) or batch[1].max() >= shape[1]:
            return 0
        if outputs[0].float().logsumexp(1).abs().max() < 0.05:
            return shape[1]
        # Made-up outputs, so that the answer is the same at every stage of the training.
        logits = (
            torch.arange(outputs[0].numel(), device=batch[1].device).view(shape).sin() / 4 + 0.5
        )
        shifted = logits + torch.linspace(0.1, 0.2, len(logits), device=logits.device)[:, None]
        losses = []
        for made_up in (logits, shifted):
            with _outputs_of(model, lambda _, made_up=made_up: made_up):  # type: ignore[misc]
                losses.append(site.loss(batch))
    return shape[1] if torch.isclose(losses[0], losses[1], rtol=1e-4) else 0


def count_labels(counts: Tensor, batch: Batch) -> None:
    if len(counts):
        labels = batch[1].long()  # a negative one marks a sample to ignore
        counts.index_add_(0, labels.clamp(0, len(counts) - 1), (labels >= 0).long())


def is_skewed(counts: Tensor) -> bool:
    """Whether the labels are further from even than their number alone would make them."""
    if not (total := int(counts.sum())):
        return False
    shares = counts / total
    divergence_nats = float(torch.xlogy(shares, shares * len(counts)).sum())
    return divergence_nats > _SKEWED_FROM_NATS + len(counts) / total


class SkewedVisit:
    """The losses of one visit to a peer whose labels are skewed."""

    def __init__(self, model: nn.Module, site: Site, counts: Tensor, probe: Batch) -> None:
        self._model, self._site, self._probe = model, site, probe
        self._batch_norms = BatchNorms(model)
        with (
            torch.no_grad(),
            _evaluating(model),
            self._batch_norms.measured(),
            _outputs_of(model) as outputs,
        ):
            site.loss(probe)
        log_shares = ((counts + _PSEUDO_COUNT) / (counts + _PSEUDO_COUNT).sum()).log()
        self._offsets = log_shares * _strength(outputs[0].float(), probe[1].long(), log_shares)
        self._caller = _LossCaller(model, site.loss)
        self._arrived = {
            name: tensor.detach().clone()
            for name, tensor in (*self._caller.named_parameters(), *self._caller.named_buffers())
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        self._batch_norms.adopt_local_statistics()

    def adjusted_loss(self, batch: Batch) -> Tensor:
        """The offsets explain which classes are common here, so the weights need not."""
        with _outputs_of(self._model, self._adjust):
            return self._site.loss(batch)

    def loss(self, batch: Batch) -> Tensor:
        """Also draws the outputs towards those of the model as it arrived."""
        with torch.no_grad(), _evaluating(self._model), _outputs_of(self._model) as before:
            torch.func.functional_call(self._caller, self._arrived, (batch,))
        with _outputs_of(self._model, self._adjust) as now:
            loss = self._site.loss(batch)
        softened = [(outputs[0].float() / _TEMPERATURE).log_softmax(1) for outputs in (now, before)]
        drift = F.kl_div(softened[0], softened[1], reduction="batchmean", log_target=True)
        return loss + _DISTILLATION_WEIGHT * _TEMPERATURE**2 * drift

    def leave(self) -> None:
        self._batch_norms.store_statistics(lambda: self._site.loss(self._probe))

    def _adjust(self, outputs: Tensor) -> Tensor:
        """Log-probabilities stay log-probabilities."""
        outputs = outputs.float()
        return (outputs + self._offsets).log_softmax(1) + outputs.logsumexp(1, keepdim=True)


def _strength(logits: Tensor, labels: Tensor, log_shares: Tensor) -> Tensor:
    """How much of this peer's label shares the model lacks, less a little.

    Each visit thus teaches it a little of them. What all peers have in common, such as a class
    that is rare everywhere, builds up in the model; the rest cancels.
    """
    strengths, logits, labels = (
        _STRENGTHS.to(logits.device),
        logits[labels >= 0],
        labels[labels >= 0],
    )
    losses = [F.cross_entropy(logits + each * log_shares, labels) for each in strengths]
    return (strengths[torch.stack(losses).argmin()] - _UNDERSHOOT).clamp(0, 1)


class _LossCaller(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.forward = model, loss


@contextmanager
def _outputs_of(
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
def _evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        yield
    finally:
        model.train()
