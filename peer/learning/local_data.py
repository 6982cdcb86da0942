"""The data of one process: each peer's part of it, and what is held out for testing."""

import os
from collections.abc import Sized
from functools import cached_property, partial
from typing import cast

import numpy as np
import torch
from torch.utils.data import TensorDataset

from peer.learning.batches import Samples, labels_of, tensors_of
from peer.learning.loader import Loader
from peer.learning.partition import Indices, partition
from peer.learning.seeding import seeded
from peer.settings import Settings
from peer.tasks.task import Task

_DEFAULT_HOLDOUT, _LEAST_SAMPLES_TO_HOLD_OUT = 0.1, 10
_MAX_DEFAULT_WORKERS = 4
_MAX_SCORED_TRAINING_SAMPLES = 1000
_MAX_COPIED_BYTES = 2**30  # more is likely to be mapped from a file


class LocalData:
    def __init__(self, task: Task, settings: Settings, peers: int, device: torch.device) -> None:
        self._task, self._settings, self._device = task, settings, device
        self._loader = Loader(train := task.dataset("train_data"))
        self.samples = count = len(cast(Sized, train))
        self._uses_test_data = task.has_test_data and not settings.validation
        share = 0 if self._uses_test_data else _DEFAULT_HOLDOUT
        self.holds_out = bool(share := share if settings.holdout is None else settings.holdout)
        shards = partition(
            settings.partition, count, partial(labels_of, train), peers, settings.seed
        )
        # By its place, a sample stays on its side when more are appended.
        lots = getattr(train, "lots", None) if task.surveyed else None
        lots = np.random.default_rng([settings.seed, 1]).random(count) if lots is None else lots
        share *= count >= _LEAST_SAMPLES_TO_HOLD_OUT
        # Where the holdout is all the test data there is, validation leaves it alone.
        lots = lots - share * (settings.validation and not task.has_test_data)
        is_trained, is_held = lots >= share, (lots >= 0) & (lots < share)
        self._all_trained, self._all_held = np.flatnonzero(is_trained), np.flatnonzero(is_held)
        if settings.partition == "none":
            self._parts = [(self._all_trained, self._all_held)] * peers
        else:
            self._parts = [(shard[is_trained[shard]], shard[is_held[shard]]) for shard in shards]
        self.shard_sizes = [len(trained) for trained, _ in self._parts]
        self._training: dict[int, Samples] = {}

    def training(self, peer: int) -> Samples:
        if peer not in self._training:
            self._training[peer] = self._samples(self._loader, self._parts[peer][0])
        return self._training[peer]

    @cached_property
    def pooled(self) -> Samples:
        """All that any peer trains on."""
        return self._samples(self._loader, self._all_trained)

    @cached_property
    def scored_training(self) -> Samples:
        """A fixed draw from `pooled`, which costs no more to score than `test`."""
        shuffled = np.random.default_rng([self._settings.seed, 2]).permutation(self._all_trained)
        drawn = shuffled[: min(_MAX_SCORED_TRAINING_SAMPLES, len(self.test))]
        return self._samples(self._loader, np.sort(drawn))

    def testing(self, peer: int | None) -> Samples:
        """What that peer tests the final model on; without a peer, `test`."""
        if peer is not None and (self.holds_out or not self._uses_test_data):
            return self._samples(self._loader, self._parts[peer][1])
        return self.test

    @cached_property
    def test(self) -> Samples:
        """The task's test data, or else all that is held out."""
        if not self._uses_test_data:
            return self._samples(self._loader, self._all_held)
        with seeded(self._settings.seed + 1 & 0xFFFF_FFFF):
            dataset = self._task.dataset("test_data")
        return self._samples(Loader(dataset), np.arange(len(cast(Sized, dataset))))

    def keep_only(self, peer: int) -> None:
        """Frees the other peers' samples, in a process that serves this one."""
        tensors, (trained, held) = tensors_of(self._loader.dataset), self._parts[peer]
        own = np.concatenate([trained, held])
        if 0 < sum(t.nbytes for t in tensors) < _MAX_COPIED_BYTES and len(own) < self.samples:
            self._loader = Loader(
                TensorDataset(*(tensor[torch.from_numpy(own)] for tensor in tensors))
            )
            self._parts[peer] = np.arange(len(trained)), np.arange(len(trained), len(own))

    def start_workers(self) -> None:
        """As `Loader.start_workers`, unless the samples are in memory."""
        dataset, count = self._loader.dataset, self._settings.workers
        count = min(_MAX_DEFAULT_WORKERS, len(os.sched_getaffinity(0))) if count is None else count
        if count and self.samples and not (tensors_of(dataset) or isinstance(dataset, list)):
            self._loader.start_workers(count)

    def _samples(self, loader: Loader, indices: Indices) -> Samples:
        return Samples(loader, indices, self._task.collate, self._device)
