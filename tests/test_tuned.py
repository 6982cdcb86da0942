"""`localized-sam-tuned`: its update against float64, and what each remedy is for."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

from peer.errors import UserError
from peer.learning.learner import VisitError
from peer.learning.tuned.batch_norms import BatchNorms
from peer.learning.tuned.roles import roles_of
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from peer.settings import Settings, parse_settings
from peer.wire.tensors import unpack
from tests import test_update
from tests.test_update import DEVICES, MLP, as_vector, mlp_gradient

# Six clouds that touch, so that telling them apart takes all the peers' data.
CLOUDS = """
centres = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
def clouds(labels): return TensorDataset(centres[labels] + torch.randn(len(labels), 8) / 2, labels)
def model(): return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))
def train_data(data): return clouds(torch.arange(1200) % 6)
def test_data(data): return clouds(torch.arange(1200) % 6)
"""
# One label in ten is a 1, whatever the input.
COINS = """
def coins(count): return TensorDataset(torch.randn(count, 4), (torch.rand(count) < 0.1).long())
def model(): return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
def train_data(data): return coins(4000)
def test_data(data): return coins(4000)
"""
LOG_PROBABILITIES = """
plain = model
def model(): return nn.Sequential(plain(), nn.LogSoftmax(1))
def loss(model, batch): return nn.functional.nll_loss(model(batch[0]), batch[1])
"""
SMOOTHED = """
def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.01)
"""


def make_learner(tmp_path, source, peers=2, **settings):
    return test_update.make_learner(
        tmp_path, source, peers, algorithm="localized-sam-tuned", **settings
    )


def go_round(learner):
    """Yields each visit's peer and result."""
    sizes, rules, states = learner.data.shard_sizes, learner.settings.rules, {}
    copy = Copy(Journey.start(len(sizes)), learner.blueprint().initial)
    while (journey := copy.journey).stamp.updates < rules.updates:
        peer = journey.turn % len(sizes)
        steps = rules.visit_steps(journey, sizes[peer])
        trained = learner.visit(peer, Visit(0, copy, states.get(peer, b""), steps))
        journey = journey.after_visit(peer, steps, sizes[peer], trained.gradient_norm)
        copy, states[peer] = Copy(journey, trained.weights), trained.local_state
        yield peer, trained


def figures_after_run(learner):
    final = learner.first_copy()._replace(weights=list(go_round(learner))[-1][1].weights)
    return dict(learner.score(final).means)


def orthogonalized(matrix):
    """By the singular values, where the product works on the matrix."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right * np.sqrt(matrix.size / np.sum(values**2))


@pytest.mark.parametrize("device", DEVICES)
def test_a_walk_follows_the_formulas_of_the_docs(tmp_path, device):
    source = MLP.replace("torch.randint(3, (64,))", "torch.arange(600) % 3").replace("64", "600")
    learner, task = make_learner(
        tmp_path, source, batch_size=60, updates=1000, local_steps=6, device=device
    )
    eta, w = 0.038 * 4**0.4, as_vector(learner, learner.blueprint().initial)
    size, rates = np.sqrt(np.mean(w[:35] ** 2)), np.repeat([0.12, 1.5 / 21**0.5, 0.12], [7, 21, 3])
    v, counts, done, usual = np.zeros((2, 31)), [0, 0], 0, 0
    for (peer, trained), _ in zip(go_round(learner), range(5), strict=False):
        batches = [(x.double().cpu().numpy(), y.cpu().numpy()) for x, y in task.seen[-12:]]
        momentum = 0
        for x, y in batches[::2]:
            ascent = mlp_gradient(w, x[:15], y[:15])
            done, counts[peer] = done + 1, counts[peer] + 1
            schedule = min(done / 20, 1)
            g = mlp_gradient(w + schedule * 0.05 * ascent / np.linalg.norm(ascent), x, y)
            usual += (np.linalg.norm(g) - usual) * max(1 / 50, 1 / done)
            pace = schedule * min(np.linalg.norm(g) / usual, 1)
            momentum = 0.75 * momentum + g[:35]
            step = orthogonalized((g[:35] + 0.75 * momentum).reshape(7, 5)).ravel()
            w[:35] = (1 - pace * eta**2) * w[:35] - pace * eta * size * step
            v[peer] = 0.99 * v[peer] + 0.01 * g[35:] ** 2
            w[35:] -= pace * eta * rates * g[35:] / np.sqrt(v[peer] / (1 - 0.99 ** counts[peer]))
        np.testing.assert_allclose(as_vector(learner, trained.weights), w, atol=5e-5, rtol=0)
        assert trained.gradient_norm == pytest.approx(usual, rel=1e-3)


def test_a_peer_sees_all_its_samples_before_any_again(tmp_path):
    source = MLP + "def loss(model, batch): return model(batch[0]).square().mean()"
    learner, task = make_learner(tmp_path, source, peers=1, batch_size=16, updates=4, local_steps=1)
    seen = [task.seen[-2][0][:, 0] for _ in go_round(learner)]
    assert len(torch.cat(seen).unique()) == 64


@pytest.mark.parametrize("device", DEVICES)
def test_a_skewed_visit_depends_on_its_arguments_not_on_history(tmp_path, device):
    source = CLOUDS.replace("nn.ReLU()", "nn.Dropout()")
    settings = {"partition": "similarity:0", "updates": 48, "precision": "auto", "device": device}
    used, fresh = (make_learner(tmp_path, source, 3, batch_size=32, **settings)[0] for _ in "ab")
    *_, (peer, last) = go_round(used)
    visit = Visit(0, Copy(Journey.start(3), last.weights), last.local_state, 8)
    assert used.visit(peer, visit) == fresh.visit(peer, visit)


@pytest.mark.parametrize("loss", ["", LOG_PROBABILITIES, SMOOTHED], ids=["plain", "nll", "own"])
def test_peers_with_two_classes_each_teach_all_six(tmp_path, monkeypatch, loss):
    def accuracy(partition):
        settings = {"partition": partition, "updates": 600, "batch_size": 32, "local_steps": 40}
        learners = (
            make_learner(tmp_path, CLOUDS + loss, 3, seed=s, **settings)[0] for s in range(3)
        )
        return np.mean([figures_after_run(learner)["accuracy"] for learner in learners])

    skewed = accuracy("similarity:5")
    monkeypatch.setattr("peer.learning.tuned.skew.is_skewed", lambda *_: False)
    assert skewed > 0.92  # uniform data gives 0.97
    assert skewed > accuracy("similarity:5") + 0.02


def test_a_class_that_is_rare_everywhere_stays_rare_in_the_model(tmp_path):
    learner, _ = make_learner(tmp_path, COINS, 4, updates=600, batch_size=128)
    assert figures_after_run(learner)["loss"] < 0.35  # 0.325 for the true odds, 0.69 for even ones


def test_class_weights_in_the_loss_are_not_applied_twice(tmp_path):
    source = f"""{COINS}
def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 9.0]))
"""
    learner, _ = make_learner(tmp_path, source, 4, updates=300, batch_size=128)
    assert figures_after_run(learner)["loss"] < 0.73  # 0.69 for even odds, 1.2 for 1 to 9


@pytest.mark.parametrize("logits", [1, 2])
def test_peers_with_one_of_two_classes_each_teach_both(tmp_path, logits):
    source = f"""
def two(labels): return TensorDataset(torch.randn(len(labels), 4) + 2 * labels[:, None] - 1, labels)
def model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, {logits}))
def train_data(data): return two(torch.arange(1000) % 2)
test_data = train_data
def odds(model, x): return model(x) @ torch.tensor([-1.0, 1.0])[-{logits}:]
def loss(model, batch):
    return nn.functional.binary_cross_entropy_with_logits(odds(model, batch[0]), batch[1].float())
def metrics(model, batch):
    return dict(right=((odds(model, batch[0]) > 0) == batch[1]).float().mean())
"""
    learner, _ = make_learner(tmp_path, source, partition="similarity:0", updates=400)
    assert figures_after_run(learner)["right"] > 0.94  # 0.977 is the best possible


@pytest.mark.parametrize(
    "loss",
    [
        "nn.functional.nll_loss(model(batch[0]).sigmoid().log(), batch[1])",
        "nn.functional.mse_loss(model(batch[0])[:, 0], batch[1].float())",
        "(model(batch[0]) - model(batch[0] + 1)).square().mean()",
    ],
)
def test_outputs_that_are_no_logits_are_left_alone(tmp_path, monkeypatch, loss):
    monkeypatch.delattr("peer.learning.tuned.skew.SkewedVisit")
    source = f"{CLOUDS}def loss(model, batch): return {loss}"
    learner, _ = make_learner(tmp_path, source, 6, partition="similarity:0", updates=96)
    assert len(list(go_round(learner))) == 6


@pytest.mark.parametrize("loss", ["mse_loss", "binary_cross_entropy"])
def test_one_output_that_is_no_logit_is_left_alone(tmp_path, monkeypatch, loss):
    monkeypatch.delattr("peer.learning.tuned.skew.SkewedVisit")
    source = f"""
def model(): return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
def train_data(data): return TensorDataset(torch.randn(200, 4), torch.zeros(200, 1))
def loss(model, batch): return nn.functional.{loss}(model(batch[0]), batch[1])
"""
    assert len(list(go_round(make_learner(tmp_path, source, updates=32)[0]))) == 2


AWKWARD_CLASSIFIERS = {
    "a second output in training": """
plain = model
class Net(nn.Sequential):
    def forward(self, x): return (self[0](x), x) if self.training else self[0](x)
def model(): return Net(plain())
def loss(model, batch): return nn.functional.cross_entropy(model(batch[0])[0], batch[1])
""",
    "a loss that works only in training": """
def loss(model, batch):
    assert model.training
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
""",
    "float64 with class weights": """
plain = model
def model(): return plain().double()
def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0].double()), batch[1], torch.ones(6).double())
""",
    "bfloat16 weights": """
plain = model
def model(): return plain().bfloat16()
def loss(model, batch): return nn.functional.cross_entropy(model(batch[0].bfloat16()), batch[1])
""",
    "ignored labels": """
def train_data(data):
    inputs, labels = clouds(torch.arange(1200) % 6).tensors
    return TensorDataset(inputs, labels.masked_fill(labels == 3, -100))
""",
    "recurrent": """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 8, batch_first=True), nn.Linear(8, 6)
    def forward(self, x): return self.head(self.gru(x.view(-1, 4, 2))[1][0])
model = Net
""",
}


@pytest.mark.parametrize("kind", AWKWARD_CLASSIFIERS)
def test_awkward_classifiers_learn_on_skewed_peers(tmp_path, kind):
    source = CLOUDS + AWKWARD_CLASSIFIERS[kind]
    learner, _ = make_learner(
        tmp_path, source, partition="similarity:20", updates=160, batch_size=32
    )
    losses = [trained.loss for _, trained in go_round(learner)]
    assert sum(losses[-2:]) < 0.7 * sum(losses[:2])


@pytest.mark.parametrize("failing_call", range(1, 7))
def test_a_passing_error_changes_nothing_about_later_visits(tmp_path, failing_call):
    source = (
        CLOUDS
        + """
calls = []
def loss(model, batch):
    calls.append(None)
    if len(calls) == failing_call: raise MemoryError
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
    )
    results = []
    for call in (failing_call, 0):
        learner, task = make_learner(tmp_path, source, partition="similarity:0", batch_size=32)
        task.failing_call, visit = (
            call,
            Visit(0, Copy(Journey.start(2), learner.blueprint().initial), b"", 4),
        )
        with contextlib.suppress(VisitError):
            learner.visit(0, visit)
        results.append(learner.visit(0, visit))
    assert results[0] == results[1]


def test_batchnorm_computes_the_same_function_with_another_peers_statistics():
    torch.manual_seed(0)
    net = nn.BatchNorm2d(3)
    spreads = torch.tensor([3, 1, 1 / 3])[:, None, None]
    local, elsewhere = spreads * torch.randn(2000, 3, 8, 8) + 2, torch.randn(9, 3, 8, 8)
    layers, before = BatchNorms(net), net.eval()(elsewhere)
    with layers.measured():
        on_arrival = net(local)
    layers.adopt_local_statistics()
    torch.testing.assert_close(net.train()(local), on_arrival, atol=1e-2, rtol=1e-2)
    net(elsewhere)
    layers.store_statistics(lambda: net(local))
    torch.testing.assert_close(net.eval()(elsewhere), before, atol=1e-2, rtol=1e-2)
    assert net.momentum == 0.1


def test_batchnorms_scales_do_not_shrink_from_hop_to_hop(tmp_path):
    settings = {"partition": "similarity:0", "updates": 600, "batch_size": 32, "local_steps": 6}
    learner, _ = make_learner(tmp_path, CLOUDS, 3, **settings)
    *_, (_, last) = go_round(learner)
    assert unpack(last.weights, learner.blueprint().layout)["1.weight"].median() > 0.7


@pytest.mark.parametrize(
    "initialize",
    [nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.uniform_, nn.init.eye_, nn.init.zeros_],
)
def test_an_untrained_model_is_trained_at_the_full_rate(initialize):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 300), nn.Linear(300, 40), nn.Linear(40, 3))
    for layer in net:
        initialize(layer.weight)
    first, bias, second, *_ = roles_of(net)
    assert first.decays and second.decays and first.rate > 0.05 and bias.rate == 0.12


def test_pretrained_weights_move_gently_and_a_new_head_does_not(tmp_path):
    source = CLOUDS + (
        "def model(): return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), "
        "nn.ReLU(), nn.Linear(64, 6))"
    )
    learner, task = make_learner(tmp_path, source, updates=300, batch_size=32)
    net = task.model()
    fresh = roles_of(net)
    net.load_state_dict(unpack(list(go_round(learner))[-1][1].weights, learner.blueprint().layout))
    net[-1].reset_parameters()
    tuned = roles_of(net)
    assert tuned[2].rate < fresh[2].rate / 15 and not tuned[2].decays
    assert tuned[4] == fresh[4]


def test_a_pretrained_layer_is_recognized_among_many_new_ones():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)), nn.Linear(64, 3))
    fresh = roles_of(net)
    net[0].weight.data += torch.randn(64, 1) * torch.randn(64) / 20
    matrix, bias, *others = roles_of(net)
    assert matrix.rate < fresh[0].rate / 15 and bias.rate < fresh[1].rate / 15
    assert [role.rate for role in others] == [role.rate for role in fresh[2:]]


REGRESSIONS = {
    "a bias far from its start": """
def model(): return nn.Linear(4, 1)
def samples(x): return TensorDataset(x, 5 * x[:, 0] + 20)
def train_data(data): return samples(torch.randn(500, 4))
""",
    "embeddings that start tiny": """
class model(nn.Embedding):
    def __init__(self): super().__init__(20, 8, _weight=torch.randn(20, 8) / 1000)
    def forward(self, pairs): return super().forward(pairs).prod(1).sum(1)
def samples(pairs): return TensorDataset(pairs, (pairs % 3).prod(1).float())
def train_data(data): return samples(torch.randint(20, (2000, 2)))
""",
}


@pytest.mark.parametrize("kind", REGRESSIONS)
def test_weights_grow_as_far_as_the_task_needs(tmp_path, kind):
    loss = "def loss(model, batch): return (model(batch[0]).flatten() - batch[1]).square().mean()"
    learner, _ = make_learner(tmp_path, REGRESSIONS[kind] + loss, updates=2000, rho=0)
    losses = [trained.loss for _, trained in go_round(learner)]
    assert losses[-1] < losses[0] / 100


def test_a_short_run_reaches_every_peer_unless_k_is_given():
    assert Settings(updates=600).for_peers(20).local_steps == 16
    assert Settings(updates=600).for_peers(50).local_steps == 8
    assert Settings(updates=600).for_peers(4000).local_steps == 1
    assert Settings(updates=600, local_steps=16).for_peers(50).local_steps == 16
    assert Settings(updates=600, algorithm="localized-sam").for_peers(4000).local_steps == 5


def test_the_updates_follow_the_data_unless_shares_are_given():
    def updates_by_peer(**settings):
        rules, journey, updates = (
            Settings(updates=10**6, **settings).rules,
            Journey.start(3),
            [0] * 3,
        )
        for peer, samples in list(enumerate([100, 500, 600])) * 200:
            steps = rules.visit_steps(journey, samples)
            journey, updates[peer] = (
                journey.after_visit(peer, steps, samples),
                updates[peer] + steps,
            )
        return updates

    assert updates_by_peer() == pytest.approx([800, 4000, 4800], rel=0.02)
    assert updates_by_peer(shares=(1, 1, 1)) == [3200] * 3
    assert updates_by_peer(algorithm="localized-sam") == [1000] * 3


def test_the_papers_settings_are_not_silently_ignored():
    with pytest.raises(UserError, match="'second_moment' is no setting of localized-sam-tuned"):
        parse_settings({"second_moment": "average"})
