"""Whole commands on a GPU."""

import pytest
import torch

from tests.helpers import TINY_TASK, result_of, rwpeer
from tests.test_run import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
HUNGRY = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
def model(): return nn.Linear(4, 2)
def train_data(data): return TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
def loss(model, batch):
    torch.empty(torch.cuda.mem_get_info()[1] * 2 // 5, dtype=torch.uint8, device="cuda")
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.mark.parametrize(
    "flags",
    [[], ["--partition", "dirichlet:0.3"], ["--algorithm", "rw-adam"], ["--precision", "float32"]],
)
def test_run_ends_where_simulate_does(tmp_path, flags):
    for command in ("run", "simulate"):
        rwpeer(command, "--updates", 200, *flags, "--out", tmp_path / command)
    assert_same(tmp_path / "run", tmp_path / "simulate")
    assert result_of(tmp_path / "run")["hardware"]["device"] == "cuda"
    assert not result_of(tmp_path / "run")["troubles"]


@pytest.mark.parametrize("algorithm", ["fedavg", "gossip", "mime", "scaffold", "choco", "fedbuff"])
def test_replayed_rounds_are_the_eager_ones(tmp_path, algorithm):
    common = ["simulate", "--task", TINY_TASK, "--updates", 20, "--algorithm", algorithm]
    rwpeer(*common, "--out", tmp_path / "replayed")
    rwpeer(*common, "--no-cuda-graphs", "--out", tmp_path / "eager")
    eager, replayed = (result_of(tmp_path / name)["test_loss"] for name in ("eager", "replayed"))
    assert replayed == pytest.approx(eager, rel=1e-3)


def test_peers_share_a_gpu_that_cannot_hold_all_their_visits(tmp_path):
    (task := tmp_path / "hungry.py").write_text(HUNGRY)
    rwpeer("run", "--task", task, "--updates", 40, "--out", tmp_path / "run")
    result = result_of(tmp_path / "run")
    assert not result["troubles"] and not result["unseen"] and not result["lost_updates"]


async def test_hosts_with_and_without_a_gpu_train_together(make_fleet):
    fleet = make_fleet(3, failure_timeout_s=10, threads=1)
    fleet.start(0, 1)
    fleet.start(2, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert (await fleet.finished())["updates"] == 200
    assert {visit.peer for visit in fleet.visits()} == {0, 1, 2}
