import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from peer.errors import UserError
from peer.learning.batches import labels_of
from peer.learning.partition import partition

LABELS = np.arange(10_000) % 10
SPECS = [
    "uniform",
    "dirichlet:0.001",
    "dirichlet:0.5",
    "similarity:0",
    "similarity:37",
    "similarity:100",
]


def largest_class_share(spec):
    shards = partition(spec, len(LABELS), lambda: LABELS, 10, seed=0)
    return np.mean(
        [np.bincount(LABELS[shard]).max() / len(shard) for shard in shards if len(shard)]
    )


@given(st.sampled_from(SPECS), st.integers(1, 200), st.integers(1, 30), st.integers(0, 99))
def test_each_sample_goes_to_exactly_one_peer(spec, samples, peers, seed):
    shards = partition(spec, samples, lambda: LABELS[:samples], peers, seed)
    assert len(shards) == peers
    assert sorted(np.concatenate(shards)) == list(range(samples))
    if not spec.startswith("dirichlet"):
        assert np.ptp([len(shard) for shard in shards]) <= 1


def test_the_argument_sets_the_skew():
    assert largest_class_share("similarity:0") == 1
    assert largest_class_share("similarity:50") == pytest.approx(0.55, abs=0.03)
    assert largest_class_share("uniform") < 0.13
    assert largest_class_share("dirichlet:1000") < 0.13
    assert largest_class_share("dirichlet:0.1") > 0.45


def test_with_none_each_peer_has_everything():
    assert [list(shard) for shard in partition("none", 3, None, 2, 0)] == [[0, 1, 2]] * 2


def test_labels_come_from_any_classification_data_set():
    tensors = TensorDataset(torch.zeros(3), torch.tensor([2, 0, 1]))
    assert list(labels_of(Subset(tensors, [2, 0]))) == [1, 2]
    assert list(labels_of([("a", 1), ("b", torch.tensor(0))])) == [1, 0]
    for unlabelled in ([("a", 0.5)], [{"x": 1}], TensorDataset(torch.zeros(3))):
        with pytest.raises(UserError, match="class number"):
            labels_of(unlabelled)
