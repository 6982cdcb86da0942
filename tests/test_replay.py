"""Captured updates against eager ones. On a CPU, a recording of the operators plays the graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from peer.learning.replay import Replayer
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from tests.test_update import ALGORITHMS, DEVICES, as_vector, make_learner

NET = """
import random
class Net(nn.Sequential):
    calls = 0
def model():
    return Net(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4))
def train_data(data): return TensorDataset(torch.randn(96, 2, 4, 4), torch.randint(4, (96,)))
"""


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats the operators on the same memory, and runs no Python."""

    def __init__(self, work):
        super().__init__()
        self.calls = []
        with self:
            self.loss = work()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs or {}, result := func(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def __call__(self):
        renewed = {}
        for func, args, kwargs, recorded in self.calls:
            args, kwargs = tree_map(lambda leaf: renewed.get(id(leaf), leaf), (args, kwargs))
            results = zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True)
            renewed.update((id(old), new) for old, new in results if torch.is_tensor(old))
        return renewed[id(self.loss)]


def walk(tmp_path, source, device, captured, **settings):
    """The weights and losses after visits to four peers and back, and the graphs that were kept."""
    learner, _ = make_learner(tmp_path, source, 4, device=device, cuda_graphs=captured, **settings)
    if captured and device == "cpu":
        learner.trainer(b"")._replayer = Replayer(learner.trainer(b"").model, Recording)
    copy, states, losses = Copy(Journey.start(4), learner.blueprint().initial), {}, []
    for peer in (0, 1, 2, 3, 0, 1):
        trained = learner.visit(peer, Visit(0, copy, states.get(peer, b""), 3))
        copy = Copy(copy.journey.after_visit(peer, 3, 24, trained.gradient_norm), trained.weights)
        states[peer] = trained.local_state
        losses.append(trained.loss)
    graphs = [graph for graph in learner.trainer(b"")._replayer._graphs.values() if graph]
    return [*as_vector(learner, copy.weights), *losses], len(graphs)


def graphs_in_a_walk_like_the_eager_one(tmp_path, source, device, **settings):
    eager, none = walk(tmp_path, source, device, False, **settings)
    replayed, graphs = walk(tmp_path, source, device, True, **settings)
    assert none == 0
    assert replayed == pytest.approx(eager, rel=1e-3, abs=1e-5)
    return graphs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "rw-adam", "walkman"])
@pytest.mark.parametrize("partition", ["uniform", "similarity:0"])
def test_a_replayed_walk_is_the_eager_one(tmp_path, device, algorithm, partition):
    settings = {"algorithm": algorithm, "partition": partition}
    assert graphs_in_a_walk_like_the_eager_one(tmp_path, NET, device, **settings) >= 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("algorithm", "graphs"), list(zip(ALGORITHMS, (0, 1), strict=True)))
def test_dropout_is_replayed_unless_both_passes_need_the_same(tmp_path, device, algorithm, graphs):
    source = NET.replace("nn.ReLU()", "nn.Dropout()")
    assert (
        graphs_in_a_walk_like_the_eager_one(tmp_path, source, device, algorithm=algorithm) == graphs
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "scale",
    [
        "outputs.abs().max().item()",
        "outputs[outputs > 0].sum()",
        "(2 if random.random() < 0.02 else 1)",
        "(setattr(model, 'calls', model.calls + 1) or 1)",
    ],
)
def test_a_loss_that_needs_python_trains_eagerly(tmp_path, device, scale):
    source = NET + (
        "def loss(model, batch):\n"
        "    outputs = model(batch[0])\n"
        f"    return {scale} * nn.functional.cross_entropy(outputs, batch[1])"
    )
    assert graphs_in_a_walk_like_the_eager_one(tmp_path, source, device) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_is_no_obstacle(tmp_path, device):
    source = (
        NET
        + """
def model(plain=model):
    (net := plain()).register_buffer("seen", torch.ones(2).bool())
    net.register_buffer("mask", torch.full([2], -torch.inf), persistent=False)
    return net
"""
    )
    assert graphs_in_a_walk_like_the_eager_one(tmp_path, source, device) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_hides_its_tensors_trains_eagerly(tmp_path, device):
    source = (
        NET
        + """
class Box:
    def __init__(self, batch, training): self.x, self.y = batch
    def __repr__(self): return "a box"
prepare = Box
def loss(model, box): return nn.functional.cross_entropy(model(box.x), box.y)
"""
    )
    assert graphs_in_a_walk_like_the_eager_one(tmp_path, source, device) == 0
