"""One model on this host's device: a visit and a test, from bytes to bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from peer.errors import UserError
from peer.learning import walking
from peer.learning.algorithm import Algorithm, Site
from peer.learning.batches import Loaded, Samples
from peer.learning.fast_path import FastPath, choose_fast_path
from peer.learning.hardware import Hardware
from peer.learning.localized_sam import LocalizedSam
from peer.learning.model_state import ModelState, load_starting_weights
from peer.learning.partition import Indices
from peer.learning.replay import Replayer, cuda_graph
from peer.learning.seeding import seed_everything
from peer.learning.tuned.algorithm import TunedSam
from peer.learning.walking.scripted import Scripted
from peer.protocol.events import Visit, Visited
from peer.protocol.values import Buffer, Copy
from peer.settings import Settings
from peer.tasks.task import Batch, Task
from peer.wire.codec import Blueprint
from peer.wire.layout import BadPayloadError
from peer.wire.objects import UnsendableError, refuse_lazy
from peer.wire.tensors import layout_of, load, pack, processor_on

Progress = Callable[[], None]
_ALGORITHMS: dict[str, Callable[[nn.Module, Settings], Algorithm]] = {
    "localized-sam": LocalizedSam,
    "localized-sam-tuned": TunedSam,
}


def _algorithm_for(task: Task, model: nn.Module, settings: Settings) -> Algorithm:
    """A method in rounds makes no visits, so any will do that adds nothing to the weights."""
    name = "rw-sgd" if settings.in_rounds else settings.algorithm
    if name in _ALGORITHMS:
        return _ALGORITHMS[name](model, settings)
    module = task.algorithm or import_module(f"{walking.__name__}.{name.replace('-', '_')}")
    return Scripted(module, model, settings)


class Trained(NamedTuple):
    weights: Buffer
    local_state: Buffer
    grain: bytes  # the codec's
    gradient_norm: float
    loss: float  # the mean over the visit
    schema: bytes = b""
    gradients: float = 0.0  # in batches

    def as_event(self, visit: Visit) -> Visited:
        return Visited(
            visit.ticket,
            self.weights,
            self.local_state,
            self.grain,
            self.gradient_norm,
            self.schema,
        )


class Trainer:
    """Building one touches no GPU, so a process may fork after it."""

    def __init__(self, task: Task, settings: Settings, hardware: Hardware) -> None:
        self._task, self._settings, self._hardware = task, settings, hardware
        self.path: FastPath | None = None  # of the last visit
        self._paths: dict[int, FastPath] = {}
        self._plain_path = FastPath(hardware.device, hardware.threads)
        self._laid_out: FastPath | None = None
        # OpenMP's threads do not survive a fork, and their number could change the initial bits.
        torch.set_num_threads(1)
        seed_everything(settings.seed)
        self.model = task.model()
        if task.start:
            load_starting_weights(self.model, task.start)
        try:
            refuse_lazy(self.model.state_dict(keep_vars=True))
            self._algorithm = _algorithm_for(task, self.model, settings)
            self.state = ModelState(self.model, self._algorithm.travelling)
        except UnsendableError as error:
            raise UserError(f"{task.file}: {error}.") from None
        on_gpu = hardware.device.type == "cuda"
        processor = processor_on(hardware.device) if on_gpu else None
        self.blueprint = Blueprint(self.state.layout, self.state.pack(), processor)
        self._replayer = Replayer(
            self.model, cuda_graph if on_gpu and settings.cuda_graphs else None
        )

    def choose_path(self, samples: Samples, weights: Buffer) -> FastPath:
        # By batch size, so that the choice does not depend on whom this process has served before.
        if (size := min(self._settings.batch_size, len(samples))) not in self._paths:
            self.load(weights, self._plain_path, training=True)
            loss = partial(self._task.loss, self.model, self._first_batch(samples, training=True))
            self._laid_out = None
            self._paths[size] = choose_fast_path(self._hardware, self.model, loss)
        self.path = self._paths[size]
        return self.path

    def seed(self, seed: int) -> None:
        seed_everything(seed)
        self._hardware.seed(seed)

    def site(self, peer: int, samples: Samples, path: FastPath, seed: int) -> Site:
        def prepared(loaded: Loaded, size: int) -> Batch:
            return self._task.prepare(loaded(size), training=True)

        def load_batches(batches: Sequence[Indices]) -> Iterator[Loaded]:
            return (partial(prepared, loaded) for loaded in samples.load(batches, seed))

        def loss_of(batch: Batch) -> Tensor:
            with path.forward():
                return self._task.loss(self.model, batch)

        return Site(
            peer=peer,
            samples=len(samples),
            batch_size=min(self._settings.batch_size, len(samples)),
            load=load_batches,
            loss=loss_of,
            device=path.device,
            precision=path.precision,
            repeating=self._replayer.repeating,
            report=lambda loss, batches: None,
        )

    def visit(self, peer: int, samples: Samples, visit: Visit, progress: Progress) -> Trained:
        path = self.choose_path(samples, visit.copy.weights)
        trained = path.attempt(partial(self._train, peer, samples, visit, progress))
        self.blueprint.check(trained.weights)
        if not math.isfinite(trained.gradient_norm):
            raise BadPayloadError("the gradient has become NaN or infinite")
        return trained

    def test(
        self, samples: Samples, weights: Buffer, progress: Progress, exact: bool
    ) -> dict[str, float]:
        """The means of the loss and the metrics. `exact` takes no fast path."""
        path = self._plain_path if exact or not self.path else self.path
        return path.attempt(partial(self._test, samples, weights, progress))

    @torch.no_grad()
    def try_testing(self, samples: Samples) -> None:
        """On one batch, and on one thread."""
        self._task.measure(self.model.eval(), self._first_batch(samples, training=False))

    def _first_batch(self, samples: Samples, training: bool) -> Batch:
        size = min(self._settings.batch_size, len(samples))
        return self._task.prepare(next(samples.load([np.arange(size)], seed=0))(size), training)

    def load(self, weights: Buffer, path: FastPath, training: bool) -> None:
        self._hardware.activate(path.threads)
        if path != self._laid_out:
            path.lay_out(self.model.to(path.device))
        self._laid_out = path
        self.model.train(training)
        self.state.load(weights)

    def _test(
        self, samples: Samples, weights: Buffer, progress: Progress, path: FastPath
    ) -> dict[str, float]:
        self.load(weights, path, training=False)
        size, totals = self._settings.batch_size, dict[str, float]()
        batches = np.split(np.arange(len(samples)), range(size, len(samples), size))
        for positions, loaded in zip(batches, samples.load(batches, seed=0), strict=True):
            with torch.no_grad():
                batch = self._task.prepare(loaded(size), training=False)
                with path.forward():
                    means = self._task.measure(self.model, batch)
            for name, mean in means.items():
                totals[name] = totals.get(name, 0) + mean * len(positions)
            progress()
        return {name: total / len(samples) for name, total in totals.items()}

    def _train(
        self, peer: int, samples: Samples, visit: Visit, progress: Progress, path: FastPath
    ) -> Trained:
        chance = np.random.default_rng([self._settings.seed, visit.copy.journey.turn])
        seed, losses, gradients = int(chance.integers(2**32)), [], []

        def report(loss: Tensor, batches: float) -> None:
            losses.append(loss.reshape(()))
            gradients.append(batches)
            progress()

        self.load(visit.copy.weights, path, training=True)
        site = self.site(peer, samples, path, seed)._replace(report=report)
        state = self._algorithm.initial_state(site)
        state_layout = layout_of(state)
        if visit.local_state:
            load(visit.local_state, state_layout, state)
        self.seed(seed)
        with self.state.frozen_stays():
            gradient_norm = self._algorithm.train(site, state, visit, chance)
        weights = self.state.pack()
        grain, loss = self._grain(visit.copy, weights), torch.stack(losses).float().mean().item()
        return Trained(
            weights, pack(state, state_layout), grain, gradient_norm, loss, gradients=sum(gradients)
        )

    def _grain(self, arrived: Copy, trained: Buffer) -> bytes:
        if self._settings.codec == "none":
            return b""
        return self.blueprint.delta.grain_after_visit(
            arrived.weights, trained, arrived.grain, self.state.trained, self._settings.coarseness
        )
