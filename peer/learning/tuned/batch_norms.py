"""Lets BatchNorm train on one peer's data without making the model another function there.

Normalizing by a batch of two classes wipes out what sets them apart from the other eight. So on
arrival each layer's scale and shift are rewritten such that, with this peer's statistics, it
computes what it did with the stored ones, but for one factor in all its scales.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorms:
    def __init__(self, model: nn.Module) -> None:
        """Takes the layers that train on batch statistics, and whose scale and shift may change."""
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
            if layer.affine and layer.weight.requires_grad and layer.bias.requires_grad
        ]
        self._seen: dict[_BatchNorm, list[tuple[Tensor, Tensor]]] = {}

    def freeze(self) -> None:
        """For this visit. In a batch of one class, the mean is all that marks the class."""
        while self._layers:
            self._layers.pop().eval()

    @contextmanager
    def measured(self) -> Iterator[None]:
        """To surround one pass in evaluation mode."""

        def measure(layer: _BatchNorm, inputs: tuple[Tensor]) -> None:
            values = inputs[0].movedim(1, -1).flatten(0, -2).float()
            mean = values.mean(0)
            variance = (values - mean).square_().sum(0) / max(1, len(values) - 1)
            self._seen.setdefault(layer, []).append((mean, variance))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(measure))
            yield

    @torch.no_grad()
    def adopt_local_statistics(self) -> None:
        for layer, ((mean, variance), *further_uses) in self._seen.items():
            assert layer.running_mean is not None and layer.running_var is not None
            if not further_uses:
                deviation = (layer.running_var + layer.eps).sqrt()
                layer.bias.add_(layer.weight * (mean - layer.running_mean) / deviation)
                growth = ((variance + layer.eps).sqrt() / deviation).log()
                # Each visit fits the layer to its own peer, so the next finds all channels weaker.
                # Following that too would shrink the scales with every hop.
                layer.weight.mul_((growth - growth.mean()).exp())
                layer.running_mean.copy_(mean)
                layer.running_var.copy_(variance)

    @torch.no_grad()
    def store_statistics(self, forward: Callable[[], object]) -> None:
        """Of the batch that was measured, so that its sampling error cancels."""
        momenta = {layer: layer.momentum for layer, uses in self._seen.items() if len(uses) == 1}
        try:
            for layer in momenta:
                layer.momentum = 1.0
            if momenta:
                forward()
        finally:
            for layer, momentum in momenta.items():
                layer.momentum = momentum
