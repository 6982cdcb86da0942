"""A model's tensors as flat vectors, in which an algorithm reads like its formula."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from peer.learning.algorithm import Site, trainable
from peer.learning.sam import restored, sam_gradients
from peer.tasks.task import Batch
from peer.wire.tensors import copy_all


class Flattening:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self.sizes = [tensor.numel() for tensor in tensors]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self._dtype = torch.float64 if is_double else torch.float32

    def parts(self, vector: Tensor) -> list[Tensor]:
        """Views of it, in the tensors' shapes."""
        pieces = torch.split(vector, self.sizes)
        return [piece.view(like.shape) for piece, like in zip(pieces, self._tensors, strict=True)]

    def zeros(self) -> Tensor:
        device = self._tensors[0].device if self._tensors else None
        return torch.zeros(sum(self.sizes), dtype=self._dtype, device=device)

    def read(self) -> Tensor:
        copy_all(self.parts(vector := self.zeros()), self._tensors)
        return vector

    def write(self, vector: Tensor) -> None:
        copy_all(self._tensors, self.parts(vector))


class Vectors:
    """Make it once the model is on its device."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._trained = model, trainable(model)
        self.weights = Flattening(self._trained)
        kept = set(model.state_dict(keep_vars=True).values())
        # BatchNorm's, as a rule.
        self.statistics = Flattening(
            [buffer for buffer in model.buffers() if buffer.is_floating_point() and buffer in kept]
        )

    def gradient(
        self, site: Site, batch: Batch, at: Tensor, rho: float, marks: bool
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient under SAM. Only a pass that `marks` changes the statistics."""

        def measure(batch: Batch, at: Tensor) -> Tensor:
            self.weights.write(at)
            with restored(() if marks else self._model.buffers()):
                loss, parts = sam_gradients(
                    self._model, self._trained, partial(site.loss, batch), rho
                )
            copy_all(self.weights.parts(g), parts)
            return loss

        g = self.weights.zeros()
        with site.repeating(measure, [g], (rho, marks)) as step:
            return step(batch, at), g
