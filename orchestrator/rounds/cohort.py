"""The clients, as a method sees them: their gradients, their memory, and what they send."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peer.learning.algorithm import Site
from peer.learning.fast_path import FastPath
from peer.learning.learner import Learner
from peer.learning.partition import Indices
from peer.learning.vectors import Vectors
from peer.protocol.graph import Graph
from peer.tasks.task import Batch

SERVER, POOLED = -1, -2  # in place of a client's number
_WARM_UP, _DROPS = 1 / 60, (0.5, 0.75)  # shares of the run


class Model(NamedTuple):
    w: Tensor
    statistics: Tensor


@dataclass
class Account:
    """With the cohort's memory, all that a run needs to go on."""

    rounds: int = 0
    updates: int = 0
    gradients: float = 0.0
    messages: int = 0
    bytes_sent: int = 0
    clock_s: float = 0.0
    jobs: list[int] = field(default_factory=list)  # by client
    models_sent: list[float] = field(default_factory=list)  # by client, and last the server


class Job:
    """One client's turn. Its batches go through the client's data without repeats, then anew."""

    def __init__(
        self, cohort: Cohort, site_on: Callable[[FastPath], Site], chance: np.random.Generator
    ) -> None:
        self._cohort, self._site_on, self._chance = cohort, site_on, chance
        self._site = site_on(cohort.path)

    def batches(self, count: int) -> Iterator[Batch]:
        site, positions = self._site, list[Indices]()
        while len(positions) < count:
            order = self._chance.permutation(site.samples)
            positions += list(order[site.samples % site.batch_size :].reshape(-1, site.batch_size))
        return (loaded(site.batch_size) for loaded in site.load(positions[:count]))

    def gradient(self, at: Tensor, batch: Batch, marks: bool = True, share: float = 1) -> Tensor:
        """One that `marks` counts for the loss and the statistics. `share` is of a whole batch."""
        cohort, settings = self._cohort, self._cohort.settings
        loss, g = cohort.path.attempt(
            lambda path: cohort.vectors.gradient(
                self._site_on(path), batch, at, settings.rho, marks
            )
        )
        cohort.account.gradients += share * (2 if settings.rho else 1)
        cohort.losses += [loss] * marks
        return g.add_(at, alpha=settings.weight_decay)

    def full_gradient(self, at: Tensor) -> Tensor:
        site, total = self._site, torch.zeros_like(at)
        parts = np.array_split(np.arange(site.samples), -(-site.samples // site.batch_size))
        for part, loaded in zip(parts, site.load(parts), strict=True):
            g = self.gradient(at, loaded(len(part)), False, len(part) / site.batch_size)
            total.add_(g, alpha=len(part) / site.samples)
        return total


class Cohort:
    def __init__(self, learner: Learner, graph: Graph) -> None:
        self.settings, self.graph, self._data = learner.settings, graph, learner.data
        self.sizes = learner.data.shard_sizes
        self.holders = [client for client, size in enumerate(self.sizes) if size]
        self._trainer = trainer = learner.trainer(b"")
        smallest = min(self.holders, key=self.sizes.__getitem__)
        self.path = trainer.choose_path(self._data.training(smallest), trainer.blueprint.initial)
        trainer.load(trainer.blueprint.initial, self.path, training=True)
        self.vectors = Vectors(trainer.model)
        self.initial = Model(self.vectors.weights.read(), self.vectors.statistics.read())
        self.account = Account(jobs=[0] * len(graph), models_sent=[0.0] * (len(graph) + 1))
        self.memory: dict[str, Tensor] = {}
        self.losses: list[Tensor] = []  # of this round

    def kept(self, name: str, owner: int, first: Tensor | None = None) -> Tensor:
        """To be changed in place. It starts as `first`, or as zeros like w."""
        if (key := f"{name}/{owner}") not in self.memory:
            self.memory[key] = torch.zeros_like(self.initial.w) if first is None else first.clone()
        return self.memory[key]

    def restore(self, memory: dict[str, Tensor]) -> None:
        """Counts and times stay on the CPU."""
        for key, tensor in memory.items():
            is_vector = not key.startswith(("count/", "roster/"))
            self.memory[key] = tensor.to(self.path.device if is_vector else "cpu", copy=True)

    def model_of(self, owner: int) -> Model:
        """To be changed in place."""
        return Model(*(self.kept(n, owner, first) for n, first in self.initial._asdict().items()))

    def chance(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, self.account.rounds, *purpose])

    def sample(self) -> list[int]:
        count = min(self.settings.clients or len(self.holders), len(self.holders))
        return sorted(self.chance().choice(self.holders, count, replace=False).tolist())

    def step_size(self, step: int) -> float:
        """For that step of this round, from 0."""
        settings, done = self.settings, self.account.updates + step
        if settings.schedule == "constant":
            return settings.learning_rate
        drops = sum(done >= share * settings.updates for share in _DROPS)
        warmth = min(1, (done + 1) / (_WARM_UP * settings.updates))
        return settings.learning_rate * warmth * 0.1**drops

    @contextmanager
    def job(self, client: int, statistics: Tensor, counts: bool = True) -> Iterator[Job]:
        """Updates `statistics` in place. Its randomness follows the client's count of jobs."""
        is_pooled, jobs = client == POOLED, self.account.jobs
        number = 0 if is_pooled else client
        chance = np.random.default_rng([self.settings.seed, number, jobs[number], 1])
        samples = self._data.pooled if is_pooled else self._data.training(client)
        seed = int(chance.integers(2**32))
        self._trainer.seed(seed)
        self.vectors.statistics.write(statistics)
        yield Job(self, partial(self._trainer.site, number, samples, seed=seed), chance)
        statistics.copy_(self.vectors.statistics.read())
        for each in self.holders if is_pooled else [client]:
            jobs[each] += counts

    def send(self, sender: int, vectors: float = 0, size_bytes: int = 0, count: int = 1) -> None:
        """Counts messages of whole vectors and compressed bytes. Each has the statistics too."""
        w, statistics = self.initial
        size_bytes += round(vectors * w.nbytes)
        self.account.messages += count
        self.account.bytes_sent += count * (size_bytes + statistics.nbytes)
        self.account.models_sent[sender] += count * size_bytes / w.nbytes


# From the cohort and the round's number of steps to the model that the run has then.
Method = Callable[[Cohort, int], Model]


def mean(vectors: Sequence[Tensor], weights: Sequence[float] | None = None) -> Tensor:
    weights = weights or [1.0] * len(vectors)
    total = torch.zeros_like(vectors[0])
    for vector, weight in zip(vectors, weights, strict=True):
        total.add_(vector, alpha=weight / sum(weights))
    return total
