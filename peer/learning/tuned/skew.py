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
from peer.learning.sam import restored
from peer.learning.tuned.batch_norms import BatchNorms
from peer.tasks.task import Batch, is_labelled

_SKEWED_FROM_NATS = 0.05
_PSEUDO_COUNT = 0.5
_STRENGTHS = torch.linspace(0, 1.5, 16)
_UNDERSHOOT = 0.1
_DISTILLATION_WEIGHT, _TEMPERATURE = 0.15, 3.0


def classes_of(model: nn.Module, site: Site) -> int:
    """0 unless a batch is (input, class number), and the model gives a row of scores for each."""
    batch = site.batch(np.arange(site.batch_size))
    if not is_labelled(batch) or isinstance(model, torch.jit.ScriptModule):  # it bears no hooks
        return 0
    with torch.no_grad(), restored(model.buffers()), _outputs_of(model) as outputs:
        site.loss(batch)
    match outputs:
        case [Tensor(shape=[rows, classes])] if rows == len(batch[1]):
            return int(classes)
    return 0


def gives_logits(model: nn.Module, site: Site, batch: Batch) -> bool:
    """Its outputs are log-probabilities, or the loss is blind to a constant added to a sample's.

    Raises whatever the task's loss raises with the model in evaluation mode.
    """
    with torch.no_grad(), _evaluating(model):
        with _outputs_of(model) as seen:
            site.loss(batch)
        outputs = _widened(seen[0])
        if batch[1].max() >= outputs.shape[1]:
            return False
        if outputs.logsumexp(1).abs().max() < 0.05:
            return True

        def loss_for(made_up: Tensor) -> Tensor:
            with _outputs_of(model, lambda _: made_up.to(outputs)):
                return site.loss(batch)

        # Made up, so that the answer is the same at every stage of the training.
        logits = torch.arange(outputs.numel()).view(outputs.shape).sin() / 4 + 0.5
        shifts = torch.linspace(0.1, 0.2, len(logits))[:, None]
        return bool(torch.isclose(loss_for(logits), loss_for(logits + shifts), rtol=1e-4))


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
        self._counts = counts  # they go on growing
        self._strengths = _STRENGTHS.to(counts.device)
        self._misfits = torch.zeros_like(self._strengths)
        self._fit_offsets(outputs[0], probe)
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
        self._fit_offsets(before[0], batch)
        with _outputs_of(self._model, self._adjust) as now:
            loss = self._site.loss(batch)
        softened = [(outputs[0].float() / _TEMPERATURE).log_softmax(1) for outputs in (now, before)]
        drift = F.kl_div(softened[0], softened[1], reduction="batchmean", log_target=True)
        return loss + _DISTILLATION_WEIGHT * _TEMPERATURE**2 * drift

    def leave(self) -> None:
        self._batch_norms.store_statistics(lambda: self._site.loss(self._probe))

    def _adjust(self, outputs: Tensor) -> Tensor:
        """Log-probabilities stay log-probabilities."""
        outputs = _widened(outputs)
        return (outputs + self._offsets).log_softmax(1) + outputs.logsumexp(1, keepdim=True)

    def _fit_offsets(self, logits: Tensor, batch: Batch) -> None:
        """As much of this peer's label shares as the arriving model lacks, less a little.

        Each visit thus teaches it a little of them. What all peers have in common, such as a class
        that is rare everywhere, builds up in the model; the rest cancels.
        """
        log_shares = (self._counts + _PSEUDO_COUNT).log().log_softmax(0)
        candidates = logits.float()[:, :, None] + log_shares[:, None] * self._strengths
        labels = batch[1].long().clamp_min(-1)[:, None].expand(-1, len(self._strengths))
        losses = F.cross_entropy(candidates, labels, ignore_index=-1, reduction="none")
        self._misfits += losses.sum(0)
        strength = self._strengths[self._misfits.argmin()] - _UNDERSHOOT
        self._offsets = log_shares * strength.clamp(0, 1)


def _widened(outputs: Tensor) -> Tensor:
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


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
