"""A visit against Algorithm 3, computed by hand in float64."""

import numpy as np
import pytest
import torch

from peer.learning.learner import Learner, VisitError
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from peer.settings import Settings
from peer.tasks.task import Task
from peer.wire.tensors import unpack

HEAD = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
seen = []
def prepare(batch, training):
    seen.append(batch)
    return batch
"""
MLP = """
def model(): return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
def train_data(data): return TensorDataset(torch.randn(64, 5), torch.randint(3, (64,)))
"""
ALGORITHMS = ["localized-sam", "localized-sam-tuned"]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def make_learner(tmp_path, source, peers=2, **settings):
    (tmp_path / "task.py").write_text(HEAD + source)
    defaults = {
        "task": str(tmp_path / "task.py"),
        "batch_size": 8,
        "device": "cpu",
        "holdout": 0,
        "algorithm": "localized-sam",
    }
    settings = Settings(**defaults | {"precision": "float32"} | settings)
    learner = Learner(Task(settings), settings, peers)
    return learner, learner.task._module


def visit(learner, peer=0, weights=None, state=b"", turn=0, steps=5):
    journey = Journey.start(2)._replace(visits=(turn, 0))
    return learner.visit(
        peer, Visit(0, Copy(journey, weights or learner.blueprint().initial), state, steps)
    )


def as_vector(learner, weights):
    return np.concatenate(
        [t.double().numpy().ravel() for t in unpack(weights, learner.blueprint().layout).values()]
    )


def mlp_gradient(w, x, y):
    w1, b1, w2, b2 = np.split(w, [35, 42, 63])
    hidden = np.tanh(x @ w1.reshape(7, 5).T + b1)
    odds = np.exp(hidden @ w2.reshape(3, 7).T + b2)
    outer = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / len(y)
    inner = outer @ w2.reshape(3, 7) * (1 - hidden**2)
    parts = [inner.T @ x, inner.sum(0), outer.T @ hidden, outer.sum(0)]
    return np.concatenate([part.ravel() for part in parts])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rho", "second_moment"), [(0.05, "sum"), (0, "sum"), (0.05, "average")])
def test_a_walk_is_algorithm_3_with_v_kept_by_each_peer(tmp_path, device, rho, second_moment):
    eta, delta = 0.02, 1e-5
    learner, task = make_learner(
        tmp_path, MLP, rho=rho, learning_rate=eta, second_moment=second_moment, device=device
    )
    weights, states = learner.blueprint().initial, {0: b"", 1: b""}
    w = as_vector(learner, weights)
    v, counts = {0: np.zeros_like(w), 1: np.zeros_like(w)}, {0: 0, 1: 0}
    for turn, peer in enumerate([0, 1, 0, 0, 1]):
        weights, states[peer], *_ = visit(learner, peer, weights, states[peer], turn)
        for inputs, labels in task.seen[-5:]:
            x, y = inputs.double().cpu().numpy(), labels.cpu().numpy()
            ascent = mlp_gradient(w, x, y)
            g = mlp_gradient(w + rho * ascent / np.linalg.norm(ascent), x, y)
            counts[peer] += 1
            if second_moment == "sum":
                v[peer] = moment = v[peer] + g**2
            else:
                v[peer] = 0.999 * v[peer] + 0.001 * g**2
                moment = v[peer] / (1 - 0.999 ** counts[peer])
            w = w - eta * g / np.sqrt(moment + delta)
        np.testing.assert_allclose(as_vector(learner, weights), w, atol=2e-6, rtol=0)


def test_the_defaults_are_the_papers():
    settings = Settings(task="cifar10", algorithm="localized-sam")
    assert (settings.learning_rate, settings.damping) == (0.001, 1e-5)
    assert (settings.codec, settings.walk) == ("none", "markov")
    assert (settings.local_steps, settings.rho, settings.second_moment) == (5, 0.05, "sum")


def test_batchnorm_takes_its_statistics_from_the_first_pass_alone(tmp_path):
    source = MLP + "def model(): return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))"
    learner, task = make_learner(tmp_path, source, rho=1.0)
    before = unpack(learner.blueprint().initial, learner.blueprint().layout)
    after = unpack(visit(learner, steps=1).weights, learner.blueprint().layout)
    mean_at_w = (task.seen[-1][0] @ before["0.weight"].T + before["0.bias"]).mean(0)
    assert after["1.num_batches_tracked"] == 1
    torch.testing.assert_close(after["1.running_mean"], 0.1 * mean_at_w)


def test_both_passes_see_the_same_dropout(tmp_path):
    source = MLP + (
        "draws = []\n"
        "def loss(model, batch):\n"
        "    draws.append(torch.rand(()).item())\n"
        "    return model(batch[0]).square().mean()"
    )
    learner, task = make_learner(tmp_path, source)
    visit(learner, steps=2)
    first, again, second, second_again = task.draws[-4:]
    assert first == again != second == second_again


@pytest.mark.parametrize("device", DEVICES)
def test_a_visit_depends_on_seed_and_turn_not_on_history(tmp_path, device):
    source = """
def model():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
def train_data(data): return TensorDataset(torch.randn(64, 2, 4, 4), torch.randint(3, (64,)))
"""
    used, fresh = (make_learner(tmp_path, source, precision="auto", device=device)[0] for _ in "ab")
    other_turn = visit(used, turn=2)
    assert visit(used, turn=3) == visit(fresh, turn=3) != other_turn


def test_a_peer_trains_on_its_own_samples_only(tmp_path):
    learner, task = make_learner(tmp_path, MLP, batch_size=1000)
    visit(learner, peer=0), (first := task.seen[-1][0][:, 0].tolist())
    visit(learner, peer=1), (second := task.seen[-1][0][:, 0].tolist())
    assert len(first) == len(second) == 32
    assert len({*first, *second}) == 64


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ordinary_but_awkward_models_train(tmp_path, algorithm):
    source = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.unused = nn.Conv2d(2, 3, 3), nn.Linear(2, 2)
        self.frozen = nn.Linear(12, 3).requires_grad_(False)
        self.words = nn.Embedding(3, 3, sparse=True)
    def forward(self, batch):
        x = self.conv(batch["image"])
        return self.frozen(x.view(len(x), -1)) + self.words(batch["word"])
model = Net
def train_data(data): return [{"image": torch.randn(2, 4, 4), "word": i % 3} for i in range(20)]
def loss(model, batch): return model(batch).square().mean()
"""
    learner, _ = make_learner(tmp_path, source, precision="auto", algorithm=algorithm)
    before, after = (
        unpack(w, learner.blueprint().layout)
        for w in (learner.blueprint().initial, visit(learner).weights)
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"conv.weight", "conv.bias", "words.weight"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_zero_gradient_moves_nothing(tmp_path, algorithm):
    learner, _ = make_learner(
        tmp_path,
        MLP + "def loss(model, batch): return 0 * model(batch[0]).sum()",
        algorithm=algorithm,
    )
    assert visit(learner).weights == learner.blueprint().initial


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("model(batch[0]).sum() * float('inf')", r"'0.weight' has become NaN or infinite"),
        ("1 / 0", r"ZeroDivisionError: division by zero \(task.py, line 12\)"),
        ("torch.empty(2**60)", "RuntimeError"),
    ],
)
def test_a_failed_visit_names_its_cause(tmp_path, loss, cause):
    learner, _ = make_learner(tmp_path, MLP + f"def loss(model, batch): return {loss}")
    with pytest.raises(VisitError, match=cause):
        visit(learner)


def test_a_loss_that_feeds_the_model_its_own_way_is_tested_without_accuracy(tmp_path):
    source = MLP + (
        "def test_data(data): return TensorDataset(torch.ones(4, 5).byte(), torch.ones(4).long())\n"
        "def loss(model, batch): return model(batch[0].float()).sum()"
    )
    learner, _ = make_learner(tmp_path, source)
    assert list(dict(learner.score(learner.first_copy()).means)) == ["loss"]


def test_evaluation_weighs_an_odd_last_batch_by_its_size(tmp_path):
    source = MLP + "held = TensorDataset(torch.randn(21, 5), torch.randint(3, (21,)))\n"
    learner, task = make_learner(tmp_path, source + "def test_data(data): return held")
    net = task.model()
    net.load_state_dict(unpack(learner.blueprint().initial, learner.blueprint().layout))
    logits, labels = net(task.held.tensors[0]), task.held.tensors[1]
    assert dict(learner.score(learner.first_copy()).means) == pytest.approx(
        {
            "loss": torch.nn.functional.cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(1) == labels).sum().item() / 21,
        }
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_rehearsal_leaves_no_trace(tmp_path, device):
    settings = {"algorithm": "localized-sam-tuned", "partition": "similarity:0", "device": device}
    fresh, rehearsed = (make_learner(tmp_path, MLP, **settings)[0] for _ in "12")
    rehearsed.rehearse(0)
    assert rehearsed.trainer(b"").path is not None
    assert visit(rehearsed) == visit(fresh)
