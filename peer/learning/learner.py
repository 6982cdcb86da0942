"""A visit and an evaluation, from bytes to bytes. The daemon and `simulate` share them."""

import math
import random
from collections.abc import Callable, Sized
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from peer.disk import Disk
from peer.errors import UserError
from peer.learning.algorithm import Algorithm, Site
from peer.learning.batches import Samples, labels_of
from peer.learning.fast_path import FastPath, choose_fast_path
from peer.learning.hardware import choose_hardware
from peer.learning.localized_sam import LocalizedSam
from peer.learning.memory import release_working_memory
from peer.learning.model_state import ModelState
from peer.learning.partition import Indices, partition
from peer.learning.replay import Replayer, cuda_graph
from peer.learning.tuned.algorithm import TunedSam
from peer.protocol.events import Visit, Visited
from peer.protocol.values import Buffer, Copy
from peer.settings import Settings
from peer.tasks.task import Batch, Task
from peer.wire.codec import Blueprint, Codec
from peer.wire.layout import BadPayloadError
from peer.wire.tensors import layout_of, load, pack, processor_on

Progress = Callable[[], None]
_ALGORITHMS: dict[str, Callable[[nn.Module, Settings], Algorithm]] = {
    "localized-sam": LocalizedSam,
    "localized-sam-tuned": TunedSam,
}


class Trained(NamedTuple):
    weights: Buffer
    local_state: Buffer
    grain: bytes  # the codec's
    gradient_norm: float
    loss: float  # the mean over the visit

    def as_event(self, visit: Visit) -> Visited:
        return Visited(visit.ticket, self.weights, self.local_state, self.grain, self.gradient_norm)


class VisitError(Exception):
    """The visit made no update. The message says why."""


class Learner:
    """Building one touches no GPU, so a process may fork after it."""

    def __init__(self, task: Task, settings: Settings, peers: int) -> None:
        self.task, self.settings = task, settings
        self.hardware = choose_hardware(settings)
        self.path: FastPath | None = None  # known after the first visit
        self._laid_out: FastPath | None = None
        # OpenMP's threads do not survive a fork, and their number could change the initial bits.
        torch.set_num_threads(1)
        _seed_everything(settings.seed)
        self._model = task.model()
        self._state, device = ModelState(self._model), self.hardware.device
        self.layout, self.initial = self._state.layout, self._state.pack()
        on_gpu = device.type == "cuda"
        self._blueprint = Blueprint(
            self.layout, self.initial, processor_on(device) if on_gpu else None
        )
        self._replayer = Replayer(
            self._model, cuda_graph if on_gpu and settings.cuda_graphs else None
        )
        self._algorithm = _ALGORITHMS[settings.algorithm](self._model, settings)

        train = task.dataset("train_data")
        assert train is not None
        self.samples = len(cast(Sized, train))
        labels = partial(labels_of, train)
        shards = partition(settings.partition, self.samples, labels, peers, settings.seed)
        self.shard_sizes = [len(shard) for shard in shards]
        self._shard = cache(lambda peer: Samples(train, shards[peer], self.hardware.device))
        self._test: Callable[[], Samples] | None = None

    def codec(self, disk: Disk) -> Codec:
        """One peer's, with its references on that disk."""
        return Codec(self.settings, self._blueprint, disk)

    def keep_only(self, peer: int) -> None:
        """Frees the other peers' samples, in a process that serves this one."""
        own = self._shard(peer)
        self._shard = cache(lambda peer: own)
        if len(own) < self.samples:
            own.let_go_of_the_rest()
        release_working_memory()

    def load_test_data(self) -> None:
        if (test := self.task.dataset("test_data")) is not None:
            everything = np.arange(len(cast(Sized, test)))
            if not len(everything):
                raise UserError("The test data is empty.")
            if self.hardware.device.type == "cpu":  # a GPU has to stay untouched
                self._try_testing(Samples(test, everything, self.hardware.device))
            self._test = cache(lambda: Samples(test, everything, self.hardware.device))

    def visit(self, peer: int, visit: Visit, progress: Progress = lambda: None) -> Trained:
        """Depends on its arguments and the seed alone. Calls `progress` after each update."""
        try:
            path = self._fast_path(peer, visit.copy.weights)
            trained = path.attempt(partial(self._train, peer, visit, progress))
            self._blueprint.check(trained.weights)
            if not math.isfinite(trained.gradient_norm):
                raise BadPayloadError("the gradient has become NaN or infinite")
        except VisitError:
            raise
        except BadPayloadError as error:
            raise VisitError(f"{error}; is the learning rate too high?") from None
        except (Exception, SystemExit) as error:
            raise VisitError(self.task.describe(error)) from error
        return trained

    def evaluate(
        self, weights: Buffer, progress: Progress = lambda: None, exact: bool = True
    ) -> dict[str, float]:
        """The test loss and metrics, if the task has test data. `exact` takes no fast path."""
        if self._test is None:
            return {}
        path = FastPath(self.hardware.device) if exact or not self.path else self.path
        try:
            return path.attempt(partial(self._measure, self._test(), weights, progress))
        except Exception as error:
            raise VisitError(f"testing the model failed: {self.task.describe(error)}") from error

    def _measure(
        self, samples: Samples, weights: Buffer, progress: Progress, path: FastPath
    ) -> dict[str, float]:
        self._load(weights, path, training=False)
        size, totals = self.settings.batch_size, dict[str, float]()
        for positions in np.split(np.arange(len(samples)), range(size, len(samples), size)):
            with torch.no_grad():
                batch = self.task.prepare(samples.batch(positions), training=False)
                with path.forward():
                    means = self.task.measure(self._model, batch)
            for name, mean in means.items():
                totals[name] = totals.get(name, 0) + mean * len(positions)
            progress()
        return {name: total / len(samples) for name, total in totals.items()}

    def _try_testing(self, samples: Samples) -> None:
        """Finds a mistake in the task's test code before the training, not after it."""
        try:
            batch = samples.batch(np.arange(min(len(samples), self.settings.batch_size)))
            with torch.no_grad():
                self.task.measure(self._model.eval(), self.task.prepare(batch, training=False))
        except Exception as error:
            raise UserError(f"Testing the model fails. {self.task.describe(error)}") from None

    def _load(self, weights: Buffer, path: FastPath, training: bool) -> None:
        self.hardware.activate()
        if path != self._laid_out:
            path.lay_out(self._model.to(path.device))
        self._laid_out = path
        self._model.train(training)
        self._state.load(weights)

    def _fast_path(self, peer: int, weights: Buffer) -> FastPath:
        if not len(samples := self._shard(peer)):
            raise VisitError("it has no data, and only relays the model")
        if self.path is None:
            self._load(weights, FastPath(self.hardware.device), training=True)
            first = np.arange(min(self.settings.batch_size, len(samples)))
            batch = self.task.prepare(samples.batch(first), training=True)
            loss = partial(self.task.loss, self._model, batch)
            self._laid_out = None
            self.path = choose_fast_path(self.hardware, self._model, loss)
        return self.path

    def _train(self, peer: int, visit: Visit, progress: Progress, path: FastPath) -> Trained:
        samples = self._shard(peer)
        settings, size = self.settings, min(self.settings.batch_size, len(samples))
        losses = []

        def batch(positions: Indices) -> Batch:
            return self.task.prepare(samples.batch(positions), training=True)

        def report(loss: Tensor) -> None:
            losses.append(loss.reshape(()))
            progress()

        def loss_of(batch: Batch) -> Tensor:
            with path.forward():
                return self.task.loss(self._model, batch)

        self._load(visit.copy.weights, path, training=True)
        site = Site(
            peer,
            len(samples),
            size,
            batch,
            loss_of,
            path.device,
            path.precision,
            self._replayer.repeating,
            report,
        )
        state = self._algorithm.initial_state(site)
        state_layout = layout_of(state)
        if visit.local_state:
            load(visit.local_state, state_layout, state)

        chance = np.random.default_rng([settings.seed, visit.copy.journey.turn])
        _seed_everything(int(chance.integers(2**32)))
        gradient_norm = self._algorithm.train(site, state, visit, chance)
        weights = self._state.pack()
        grain, loss = self._grain(visit.copy, weights), torch.stack(losses).float().mean().item()
        return Trained(weights, pack(state, state_layout), grain, gradient_norm, loss)

    def _grain(self, arrived: Copy, trained: Buffer) -> bytes:
        if self.settings.codec == "none":
            return b""
        return self._blueprint.delta.grain_after_visit(
            arrived.weights, trained, arrived.grain, self._state.trained, self.settings.coarseness
        )


def _seed_everything(seed: int) -> None:
    """A task's own code may draw from any of the three."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
