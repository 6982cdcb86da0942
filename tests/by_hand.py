"""Runs of the softmax task, and its gradients in NumPy. A batch is all of a peer's data."""

import itertools
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from orchestrator.experiment import Experiment
from orchestrator.run_folder import Plan, RunFolder
from orchestrator.simulation import simulate
from peer.learning.partition import partition
from peer.settings import parse_settings
from tests import softmax_task
from tests.helpers import records_of

PEERS, UNEVEN = 4, "dirichlet:2"
_X, _Y = (tensor.numpy() for tensor in softmax_task.train_data(None).tensors)
_SETTINGS = {"task": softmax_task.__file__, "partition": UNEVEN, "batch_size": 1000, "threads": 1}
SHARDS = partition(UNEVEN, len(_Y), lambda: _Y, PEERS, seed=0)
W0 = np.concatenate([p.detach().numpy().ravel() for p in softmax_task.model().parameters()])
MATRIX = softmax_task.CLASSES * softmax_task.FEATURES  # the bias follows


def gradient(w, peer=None):
    rows = slice(None) if peer is None else SHARDS[peer]
    x, y = _X[rows], _Y[rows]
    p = np.exp(x @ w[:MATRIX].reshape(softmax_task.CLASSES, -1).T + w[MATRIX:])
    error = (p / p.sum(1, keepdims=True) - np.eye(softmax_task.CLASSES)[y]) / len(y)
    return np.concatenate([(error.T @ x).ravel(), error.sum(0)])


def descended(w, peer, steps, rate, correction=0):
    for _ in range(steps):
        w = w - rate * (gradient(w, peer) + correction)
    return w


class Run:
    _numbers = itertools.count()

    def __init__(self, root, algorithm, display=lambda tally: None, name=None, **given):
        self.folder = Path(root) / (name or str(next(self._numbers)))
        values = _SETTINGS | {"algorithm": str(algorithm), "updates": 12, "precision": "float32"}
        plan = Plan.make("simulate", parse_settings(values | given))
        self.result = Experiment(RunFolder(self.folder, plan), display).conduct(simulate)
        self.state = load_file(self.folder / "model.safetensors")

    @property
    def w(self):
        return np.concatenate([self.state["weight"].ravel(), self.state["bias"]])

    @property
    def path(self):
        """The peer of each update."""
        visits = records_of(self.folder, "visit")
        return [int(each["peer"][5:]) for each in visits for _ in range(each["steps"])]

    def ends_at(self, w):
        assert np.abs(w - W0).max() > 1e-4
        np.testing.assert_allclose(self.w, w, rtol=0, atol=1e-9)
