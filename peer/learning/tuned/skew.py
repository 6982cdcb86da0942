"""Keeps a peer that holds few of the classes from overwriting what the others have taught."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peer.learning.algorithm import Site
from peer.learning.tuned import classifier
from peer.learning.tuned.batch_norms import BatchNorms
from peer.learning.tuned.classifier import evaluating, outputs_of, with_offsets
from peer.tasks.task import Batch

_SKEWED_FROM_NATS = 0.05
_PSEUDO_COUNT, _DOUBT_OF_ONE_CLASS = 0.5, 0.05
_STRENGTH_STEP, _STRENGTHS = 0.1, 16
_UNDERSHOOT = 0.1
_DISTILLATION_WEIGHT, _TEMPERATURE = 0.15, 3.0


def count_labels(counts: Tensor, batch: Batch) -> None:
    if len(counts):
        labels = classifier.labels_in(batch)  # a negative one marks a sample to ignore
        counts.index_add_(0, labels.clamp(0, len(counts) - 1), (labels >= 0).long())


def is_skewed(counts: Tensor, samples: int) -> bool:
    """Whether the labels are further from even than their number alone would make them."""
    if not (total := int(counts.sum())):
        return False
    shares = counts / total
    divergence_nats = float(torch.xlogy(shares, shares * len(counts)).sum())
    return divergence_nats > _SKEWED_FROM_NATS + len(counts) / min(total, samples)


class SkewedVisit:
    """The losses of one visit to a peer whose labels are skewed."""

    def __init__(self, model: nn.Module, site: Site, counts: Tensor, probe: Batch) -> None:
        self._model, self._site, self._probe = model, site, probe
        self._counts = counts  # they go on growing
        self._misfits = torch.zeros(_STRENGTHS, device=counts.device)
        self._offsets = torch.zeros(len(counts), device=counts.device)
        self._adjust = partial(with_offsets, offsets=self._offsets)
        self._batch_norms = BatchNorms(model)
        has_one_class = int(counts.count_nonzero()) == 1
        # Offsets that explain a peer's only class in full leave nothing to learn from it. Among
        # more than two classes, though, what such a peer would teach does more harm than good.
        self._doubt = _DOUBT_OF_ONE_CLASS if has_one_class and len(counts) == 2 else 0
        self.kind = "one class" if has_one_class else "skewed"
        if has_one_class:
            self._batch_norms.freeze()
        with torch.no_grad(), evaluating(model):
            with self._batch_norms.measured(), outputs_of(model) as outputs:
                site.loss(probe)
            self._fit_offsets(outputs[0], probe)
        self._caller = _LossCaller(model, site.loss)
        self._arrived = {
            name: tensor.detach().clone()
            for name, tensor in (*self._caller.named_parameters(), *self._caller.named_buffers())
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        self._batch_norms.adopt_local_statistics()

    @property
    def memory(self) -> list[Tensor]:
        return [self._misfits, self._offsets, *self._arrived.values()]

    def adjusted_loss(self, batch: Batch) -> Tensor:
        """The offsets explain which classes are common here, so the weights need not."""
        with outputs_of(self._model, self._adjust):
            return self._site.loss(batch)

    def loss(self, batch: Batch) -> Tensor:
        """Also draws the outputs towards those of the model as it arrived."""
        with torch.no_grad(), evaluating(self._model):
            with outputs_of(self._model) as before:
                torch.func.functional_call(self._caller, self._arrived, (batch,))
            self._fit_offsets(before[0], batch)
        with outputs_of(self._model, self._adjust) as now:
            loss = self._site.loss(batch)
        drift = F.kl_div(
            _softened(now[0]), _softened(before[0]), reduction="batchmean", log_target=True
        )
        return loss + _DISTILLATION_WEIGHT * _TEMPERATURE**2 * drift

    def leave(self) -> None:
        self._batch_norms.store_statistics(lambda: self._site.loss(self._probe))

    def _fit_offsets(self, outputs: Tensor, batch: Batch) -> None:
        """As much of this peer's label shares as the arriving model lacks, less a little.

        Each visit thus teaches it a little of them. What all peers have in common, such as a class
        that is rare everywhere, builds up in the model; the rest cancels. The task's own loss is
        the judge, since one with class weights wants no such thing in the model.
        """
        doubt = self._doubt * self._counts.sum()
        log_shares = (self._counts + _PSEUDO_COUNT + doubt).log().log_softmax(0)
        for index in range(_STRENGTHS):
            candidate = with_offsets(outputs, log_shares * index * _STRENGTH_STEP)
            misfit = classifier.loss_for(self._model, self._site, batch, candidate)
            self._misfits[index] += misfit.reshape(())
        strength = self._misfits.argmin() * _STRENGTH_STEP - _UNDERSHOOT
        torch.mul(log_shares, strength.clamp(0, 1), out=self._offsets)


def _softened(outputs: Tensor) -> Tensor:
    return (classifier.logits_in(outputs).float() / _TEMPERATURE).log_softmax(1)


class _LossCaller(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.forward = model, loss
