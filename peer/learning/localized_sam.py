"""Algorithm 3: g from SAM; v += g²; w −= η g/√(v + δ). v stays with its peer."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from peer.learning.adam import AVERAGE_DECAY
from peer.learning.algorithm import LocalState, Site, mean_squares, trainable, zeros_for
from peer.learning.sam import sam_gradients
from peer.protocol.events import Visit
from peer.settings import Settings
from peer.tasks.task import Batch


class LocalizedSam:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self.travelling: dict[str, Tensor] = {}

    def initial_state(self, site: Site) -> LocalState:
        v = {f"v{index}": zeros_for(weight) for index, weight in enumerate(trainable(self._model))}
        return {"updates": torch.zeros((), dtype=torch.int64)} | v

    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        weights, (updates, *v) = trainable(self._model), state.values()

        def update(batch: Batch, filled: Tensor) -> Tensor:
            loss_now = partial(site.loss, batch)
            loss, g = sam_gradients(self._model, weights, loss_now, self._settings.rho)
            self._descend(weights, g, v, filled)
            return loss

        counts = range(int(updates) + 1, int(updates.add_(visit.steps)) + 1)
        table = site.table([[1 - AVERAGE_DECAY**count] for count in counts])
        batches = site.load([site.random_positions(chance) for _ in counts])
        with site.repeating(update, v, kind=None) as step:
            for loaded, (filled,) in zip(batches, table, strict=True):
                site.report(step(loaded(site.batch_size), filled), 2 if self._settings.rho else 1)
        return 0.0

    @torch.no_grad()
    def _descend(
        self, weights: list[Tensor], g: list[Tensor], v: list[Tensor], filled: Tensor
    ) -> None:
        settings = self._settings
        if settings.second_moment == "sum":
            torch._foreach_addcmul_(v, g, g)
            root = list(torch._foreach_add(v, settings.damping))
        else:
            root = mean_squares(v, g, AVERAGE_DECAY, filled)
            torch._foreach_add_(root, settings.damping)
        torch._foreach_sqrt_(root)
        torch._foreach_addcdiv_(weights, g, root, value=-settings.learning_rate)
