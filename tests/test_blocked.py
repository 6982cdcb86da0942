"""oneDNN's blocked layout gives what the ordinary one gives, or is not used."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from peer.learning.blocked import Blocked, NotBlockableError
from peer.tasks.resnet import ResNet
from tests.test_update import make_learner, visit

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="no bfloat16 on x86-64"
)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.bn, self.middle = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), middle
        self.other = nn.Conv2d(16, 16, 3, padding="same", groups=2)
        self.bare, self.frozen = nn.BatchNorm2d(16, affine=False), nn.BatchNorm2d(16).eval()

    def forward(self, images):
        return self.middle(self, self.bn(self.conv(images))).mean((2, 3))


def results(make_model, blocked):
    torch.manual_seed(0)
    model, images = make_model(), torch.randn(16, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16), Blocked() if blocked else nullcontext():
        outputs = model(images).float()
    loss = (outputs * torch.randn(outputs.shape)).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    groups = ([outputs], gradients, list(model.buffers()))
    return [torch.cat([tensor.flatten().float() for tensor in group]) for group in groups]


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: ResNet(8, 10),
        lambda: Net(lambda net, x: F.max_pool2d(F.relu(x, inplace=True), 2)),
        lambda: Net(lambda net, x: x.relu().clone().add_(x) + x + 1),
        lambda: Net(lambda net, x: (x + x).add_(x.tanh()).add(x, alpha=2)),
        lambda: Net(lambda net, x: torch.cat([x, net.other(x)], 1) * x.mean()),
        lambda: Net(lambda net, x: net.frozen(net.bare(x).relu()) + x[:, :1]),
    ],
)
def test_outputs_gradients_and_statistics_are_the_ordinary_ones(make_model):
    for ordinary, blocked in zip(
        results(make_model, False), results(make_model, True), strict=True
    ):
        assert (blocked - ordinary).norm() < 0.03 * ordinary.norm()


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: x.mul_(2),
        lambda x: x[:, 0].zero_(),
        lambda x: x.__setitem__(0, 0),
        lambda x: (x.flatten(1), x.relu_()),
        lambda x: (x.detach(), x.relu_()),
        lambda x: x.data.clamp_(0, 1),
        lambda x: x.register_hook(torch.neg),
    ],
)
def test_an_effect_that_would_miss_the_original_voids_the_pass(effect):
    with pytest.raises(NotBlockableError):
        results(lambda: Net(lambda net, x: (effect(x), x)[1]), True)


def test_a_visit_that_meets_such_an_effect_starts_over_without_the_layout(tmp_path):
    source = """
class Net(nn.Sequential):
    def forward(self, x):
        x = super().forward(x)
        if len(seen) > 2:
            x.data.mul_(2)
        return x.mean((2, 3))
def model():
    return Net(*(m for i in (1, 4, 4) for m in (nn.Conv2d(i, 4, 3), nn.BatchNorm2d(4), nn.ReLU())))
def train_data(data): return TensorDataset(torch.randn(64, 1, 64, 64), torch.randint(3, (64,)))
"""
    learner, task = make_learner(tmp_path, source, precision="auto")
    started_over, trainer = visit(learner), learner.trainer(b"")
    assert trainer.path.layout == "blocked"
    assert len(task.seen) == 1 + 2 + 5
    trainer._paths[8] = trainer.path._replace(layout="plain")
    assert visit(learner) == started_over
