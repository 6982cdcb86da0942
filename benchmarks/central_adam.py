"""Adam on the pooled data of a fleet's hosts, with the same model, batches and held-out samples."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from peer.folder import PeerFolder
from peer.learning.learner import Learner
from peer.protocol.status import metrics_of
from peer.protocol.values import Score
from peer.tasks.task import Task

_WARM_UP = 0.05


class CentralAdam:
    def __init__(self, folders: list[PeerFolder], schema: bytes) -> None:
        self._settings = settings = folders[0].config.settings
        learners = [Learner(Task(settings, f.path), settings, len(folders)) for f in folders]
        self._tasks = [learner.task.bound(schema) for learner in learners]
        self._training = [learner.data.training(0) for learner in learners]
        self._testing = [learner.data.testing(0) for learner in learners]
        self._hardware = learners[0].hardware

    def run(self, learning_rate: float) -> dict[str, float]:
        """With a warm-up and a linear decay. Returns the overall metrics."""
        torch.manual_seed(self._settings.seed)
        self._hardware.activate(self._hardware.threads)
        task, updates = self._tasks[0], self._settings.updates
        model, chance = task.model().train(), np.random.default_rng(self._settings.seed)
        adam = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
        sizes = [len(samples) for samples in self._training]
        epochs = -(-updates * self._settings.batch_size // sum(sizes))
        order = np.concatenate([chance.permutation(sum(sizes)) for _ in range(epochs)])
        for done in range(updates):
            share = min((done + 1) / (_WARM_UP * updates), 1 - done / updates)
            adam.param_groups[0]["lr"] = learning_rate * share
            batch = self._batch(order[done * self._settings.batch_size :], sizes)
            with torch.autocast(
                "cpu", torch.bfloat16, self._hardware.precisions[0] == torch.bfloat16
            ):
                loss = task.loss(model, batch)
            adam.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            adam.step()
        return self._test(model.eval())

    def _batch(self, order: np.ndarray, sizes: list[int]) -> Any:
        chosen, parts = order[: self._settings.batch_size], []
        for task, samples, size in zip(self._tasks, self._training, sizes, strict=True):
            if len(own := chosen[(chosen >= 0) & (chosen < size)]):
                parts.append(task.prepare(next(samples.load([own], 0))(len(own)), training=True))
            chosen = chosen - size
        return tree_map(lambda *tensors: torch.cat(tensors), *parts)

    @torch.no_grad()
    def _test(self, model: torch.nn.Module) -> dict[str, float]:
        scores: dict[str, Score] = {}
        for task, samples in zip(self._tasks, self._testing, strict=True):
            size = self._settings.batch_size
            batches = np.split(np.arange(len(samples)), range(size, len(samples), size))
            for positions, loaded in zip(batches, samples.load(batches, 0), strict=True):
                means = task.measure(model, task.prepare(loaded(size), training=False))
                scores[str(len(scores))] = Score.of(len(positions), means)
        return metrics_of(scores)["overall"]
