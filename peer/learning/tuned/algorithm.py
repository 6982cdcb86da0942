"""One visit of `localized-sam-tuned`."""

from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from peer.learning.algorithm import LocalState, Site, trainable
from peer.learning.partition import Indices
from peer.learning.sam import cheap_sam_gradients, same_randomness, total_norm
from peer.learning.tuned import base_update, classifier, skew
from peer.learning.tuned.roles import roles_of
from peer.protocol.events import Visit
from peer.settings import Settings
from peer.tasks.task import Batch

_REFERENCE_UPDATES, _LENGTH_EXPONENT, _MAX_SPEED_UP = 4000, 0.4, 2.5
_WARM_UP, _DECAY, _NORM_MEMORY = 0.02, 0.9, 0.05  # shares of the run
_ASCENT_SHARE, _MIN_ASCENT_SAMPLES = 1 / 4, 8


def schedule(done: int, updates: int) -> float:
    return min((done + 1) / (_WARM_UP * updates), 1, (updates - done) / (_DECAY * updates))


def _relative_norm(norm: Tensor, usual: Tensor) -> Tensor:
    """The base update ignores a gradient's size. A peer with little to teach should step less."""
    return (norm / usual.clamp_min(1e-30)).clamp_max(1)


class TunedSam:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings, self._roles = model, settings, roles_of(model)
        self._rules = settings.rules
        self.travelling: dict[str, Tensor] = {}
        speed_up = (_REFERENCE_UPDATES / settings.updates) ** _LENGTH_EXPONENT
        self._learning_rate = settings.learning_rate * min(speed_up, _MAX_SPEED_UP)
        self._classes: dict[int, int] = {}
        self._gives_logits: dict[int, bool] = {}
        self._orders: dict[int, tuple[int, Indices]] = {}  # of each peer's current epoch

    def initial_state(self, site: Site) -> LocalState:
        if site.peer not in self._classes:
            self._classes[site.peer] = classifier.classes_of(self._model, site)
        weights = trainable(self._model)
        counts = torch.zeros(self._classes[site.peer], dtype=torch.int64, device=site.device)
        return base_update.initial_state(weights, self._roles) | {"label_counts": counts}

    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        model, settings, journey = self._model, self._settings, visit.copy.journey
        weights, counts = trainable(model), state["label_counts"]
        base = base_update.BaseUpdate(weights, self._roles, state, site.precision)
        skewed = self._skewed_visit(site, counts, chance)
        rough_loss, loss = (skewed.adjusted_loss, skewed.loss) if skewed else (site.loss, site.loss)
        usual_norm = torch.full((), journey.gradient_norm, dtype=torch.float32, device=site.device)

        def update(batch: Batch, rough_batch: Batch, numbers: Tensor) -> Tensor:
            scheduled, forgetting, filled, weight = numbers
            skew.count_labels(counts, batch)
            ascent = partial(rough_loss, rough_batch) if settings.rho else None
            rho = scheduled * settings.rho
            value, g = cheap_sam_gradients(model, weights, ascent, partial(loss, batch), rho)
            norm = total_norm(g).float()
            usual_norm.lerp_(norm, forgetting)
            base(
                g,
                self._learning_rate,
                weight * scheduled * _relative_norm(norm, usual_norm),
                filled,
            )
            return value

        own = range(int(state["updates"]), int(state["updates"].add_(visit.steps)))
        # A peer whose share of the data comes to less than one update takes that much of a step.
        weight = min(1, self._rules.visit_length(journey, site.samples))
        table = site.table(
            [(*self._numbers(*each), weight) for each in enumerate(own, journey.stamp.updates)]
        )
        memory = [counts, usual_norm, *base.memory, *(skewed.memory if skewed else ())]
        rough_size = max(_MIN_ASCENT_SAMPLES, int(_ASCENT_SHARE * site.batch_size))
        gradients = 1 + bool(settings.rho) * min(1, rough_size / site.batch_size)
        batches = site.load([self._positions(site, own_updates) for own_updates in own])
        with site.repeating(update, memory, (len(counts), skewed and skewed.kind)) as step:
            for loaded, numbers in zip(batches, table, strict=True):
                batch = loaded(site.batch_size)
                rough_batch = loaded(rough_size) if settings.rho else None
                site.report(step(batch, rough_batch, numbers), gradients)
        if skewed:
            skewed.leave()
        return usual_norm.item()

    def _numbers(self, done: int, own_updates: int) -> tuple[float, float, float]:
        updates = self._settings.updates
        forgetting = max(min(1, 1 / (_NORM_MEMORY * updates)), 1 / (done + 1))
        return schedule(done, updates), forgetting, base_update.filled_after(own_updates + 1)

    def _skewed_visit(
        self, site: Site, counts: Tensor, chance: np.random.Generator
    ) -> skew.SkewedVisit | None:
        if not len(counts):
            return None
        probe = site.batch(site.random_positions(chance))
        skew.count_labels(counts, probe)
        if not skew.is_skewed(counts, site.samples):
            return None
        if site.peer not in self._gives_logits:
            # A loss that works only in training mode trains as it is. The next visit asks again,
            # in case the error was a passing one.
            with suppress(Exception), same_randomness(counts.device):
                self._gives_logits[site.peer] = classifier.gives_logits(self._model, site, probe)
        if not self._gives_logits.get(site.peer):
            return None
        return skew.SkewedVisit(self._model, site, counts, probe)

    def _positions(self, site: Site, own_updates: int) -> Indices:
        """A peer's epochs go on across its visits. Each leaves out less than a batch."""
        epoch, batch = divmod(own_updates, site.samples // site.batch_size)
        if self._orders.get(site.peer, [None])[0] != epoch:
            generator = np.random.default_rng([self._settings.seed, site.peer, epoch])
            self._orders[site.peer] = epoch, generator.permutation(site.samples)
        return self._orders[site.peer][1][batch * site.batch_size : (batch + 1) * site.batch_size]
