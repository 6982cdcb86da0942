"""One visit of `localized-sam-tuned`."""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import nn

from peer.learning.algorithm import LocalState, Site, trainable
from peer.learning.partition import Indices
from peer.learning.sam import cheap_sam_gradients, total_norm
from peer.learning.tuned import base_update, skew
from peer.learning.tuned.roles import roles_of
from peer.protocol.events import Visit
from peer.settings import Settings

_REFERENCE_UPDATES, _LENGTH_EXPONENT, _MAX_SPEED_UP = 4000, 0.4, 2.5
_WARM_UP, _DECAY, _NORM_MEMORY = 0.02, 0.7, 0.05  # shares of the run
_MAX_RELATIVE_NORM = 1.5
_ASCENT_SHARE, _MIN_ASCENT_SAMPLES = 1 / 4, 8


def schedule(done: int, updates: int) -> float:
    return min((done + 1) / (_WARM_UP * updates), 1, (updates - done) / (_DECAY * updates))


class TunedSam:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings, self._roles = model, settings, roles_of(model)
        speed_up = (_REFERENCE_UPDATES / settings.updates) ** _LENGTH_EXPONENT
        self._learning_rate = settings.learning_rate * min(speed_up, _MAX_SPEED_UP)
        self._classes: dict[int, int] = {}

    def initial_state(self, site: Site) -> LocalState:
        if site.peer not in self._classes:
            self._classes[site.peer] = skew.classes_of(self._model, site)
        weights = trainable(self._model)
        counts = torch.zeros(self._classes[site.peer], dtype=torch.int64, device=weights[0].device)
        return base_update.initial_state(weights, self._roles) | {"label_counts": counts}

    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        model, settings, journey = self._model, self._settings, visit.copy.journey
        weights, counts = trainable(model), state["label_counts"]
        update = base_update.BaseUpdate(weights, self._roles, state, site.precision)
        skewed = self._skewed_visit(site, counts, chance)
        rough_loss, loss = (skewed.adjusted_loss, skewed.loss) if skewed else (site.loss, site.loss)
        usual_norm = torch.tensor(journey.gradient_norm, device=counts.device)
        forgetting = min(1, 1 / (_NORM_MEMORY * settings.updates))
        rough_size = max(_MIN_ASCENT_SAMPLES, int(_ASCENT_SHARE * site.batch_size))

        for done in range(journey.stamp.updates, journey.stamp.updates + visit.steps):
            positions = self._positions(site, int(state["updates"]))
            batch, rough_batch = site.batch(positions), site.batch(positions[:rough_size])
            skew.count_labels(counts, batch)
            value, g = cheap_sam_gradients(
                model, weights, partial(rough_loss, rough_batch), partial(loss, batch), settings.rho
            )
            # The base update ignores a gradient's size. This keeps a peer with little left to teach
            # from stepping as far as the others.
            norm = total_norm(g).float()
            usual_norm = usual_norm.lerp(norm, max(forgetting, 1 / (done + 1)))
            relative_norm = (norm / usual_norm.clamp_min(1e-30)).clamp_max(_MAX_RELATIVE_NORM)
            update(g, self._learning_rate, relative_norm * schedule(done, settings.updates))
            site.report(value)
        if skewed:
            skewed.leave()
        return usual_norm.item()

    def _skewed_visit(
        self, site: Site, counts: torch.Tensor, chance: np.random.Generator
    ) -> skew.SkewedVisit | None:
        if not len(counts):
            return None
        probe = site.batch(chance.choice(site.samples, site.batch_size, replace=False))
        skew.count_labels(counts, probe)
        return (
            skew.SkewedVisit(self._model, site, counts, probe) if skew.is_skewed(counts) else None
        )

    def _positions(self, site: Site, own_updates: int) -> Indices:
        """Each peer goes through all of its samples before it repeats one, across its visits."""
        epoch, batch = divmod(own_updates, site.samples // site.batch_size)
        order = _order(self._settings.seed, site.peer, epoch, site.samples)
        return order[batch * site.batch_size : (batch + 1) * site.batch_size]


@lru_cache(maxsize=1)
def _order(seed: int, peer: int, epoch: int, samples: int) -> Indices:
    return np.random.default_rng([seed, peer, epoch]).permutation(samples)
