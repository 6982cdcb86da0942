"""What users' own models and data sets may do."""

import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peer.learning.learner import VisitError
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from peer.wire.objects import as_state, as_tensors
from tests.helpers import result_of, rwpeer
from tests.test_update import HEAD, MLP, make_learner, visit

ODD_MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(5, 500).requires_grad_(False), nn.Linear(500, 3)
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.notes = {"best": float("inf"), 7: (None, "a"), "passes": 0, "sum": torch.zeros(2)}
    def get_extra_state(self): return self.notes
    def set_extra_state(self, notes): self.notes = notes
    def forward(self, x):
        if self.training:
            self.notes["passes"] += 1
            self.notes["sum"] += 1
        return self.head(self.frozen(x))
model = Net
"""
ON_DISK = """
import os, random, numpy
class Rows(torch.utils.data.Dataset):
    def __init__(self, data):
        (data / "rows").write_bytes(numpy.arange(64, dtype="f4").repeat(5).tobytes())
        self.file = open(data / "rows", "rb", buffering=0)
    def __len__(self): return 64
    def __getitem__(self, index):
        if os.getpid() != PARENT and (HERE / "die").exists(): os._exit(1)
        self.file.seek(20 * index)
        noise = random.random() + numpy.random.rand() + torch.rand(())
        os.sched_yield()
        row = torch.frombuffer(bytearray(self.file.read(20)), dtype=torch.float32)
        return {"x": row / 64 + noise, "words": ["w"] * (index % 3), "by": os.getpid()}
PARENT, HERE, train_data = os.getpid(), __import__("pathlib").Path(__file__).parent, Rows
def collate(samples):
    return {"x": torch.stack([s["x"] for s in samples]), "by": {s["by"] for s in samples}}
def loss(model, batch): return model(batch["x"]).square().mean()
"""
OBJECTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=6,
)


@given(OBJECTS)
def test_any_plain_extra_state_comes_back(value):
    assert as_state(as_tensors({"extra": value})) == {"extra": value}


def test_whatever_the_state_dict_holds_comes_back_and_frozen_weights_stay_home(tmp_path):
    (task := tmp_path / "odd.py").write_text(HEAD + MLP + ODD_MODEL)
    flags = ["--task", task, "--updates", 20, "--rho", 0, "--algorithm", "localized-sam"]
    done = rwpeer("run", *flags, "--peers", 2, "--out", out := tmp_path / "out")
    scope = {}
    exec(textwrap.dedent(done.stdout.partition("To load it:")[2]), scope)
    net, result = scope["net"], result_of(out)
    assert net.notes.pop("sum").tolist() == [20, 20]
    assert net.notes == {"best": float("inf"), 7: (None, "a"), "passes": 20}
    assert net.graph.is_sparse and net.graph.to_dense().equal(torch.eye(3))
    torch.manual_seed(0)
    assert net.frozen.weight.equal(scope["model"]().frozen.weight)
    assert result["bytes_sent"] / result["hops"] < 4 * 1503 + 2**14 + 1500  # and not 4 * 3000 more

    peers = result["metrics"]["peers"].values()
    assert 0 < sum(peer["samples"] for peer in peers) == result["metrics"]["overall"]["samples"]
    assert result["metrics"]["overall"]["loss"] == pytest.approx(result["test_loss"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("model.frozen.bias.data.add_(1)", "frozen parameter 'frozen.bias' has changed"),
        ("model.notes['sum'] = torch.zeros(1)", "'_extra_state#0' has changed its shape"),
        ("model.notes['log'] = 'x' * 10**5", "has outgrown"),
        ("model.notes['set'] = {1}", "holds a set that cannot travel"),
    ],
)
def test_a_change_that_could_not_travel_fails_the_visit(tmp_path, change, cause):
    source = (
        f"{MLP}{ODD_MODEL}def loss(model, batch):\n    {change}\n    return model(batch[0]).sum()"
    )
    with pytest.raises(VisitError, match=cause):
        visit(make_learner(tmp_path, source)[0])


def test_other_frozen_weights_make_another_model(tmp_path):
    one, other = (make_learner(tmp_path, MLP + ODD_MODEL, seed=seed)[0] for seed in (0, 1))
    assert one.blueprint().layout.slots == other.blueprint().layout.slots
    assert str(one.blueprint().layout) != str(other.blueprint().layout)


def test_workers_give_what_the_peer_would_load_and_may_die(tmp_path):
    alone, _ = make_learner(tmp_path, MLP + ON_DISK, algorithm="localized-sam-tuned")
    helped, task = make_learner(tmp_path, MLP + ON_DISK, algorithm="localized-sam-tuned", workers=3)
    helped.data.start_workers()
    assert visit(helped, steps=30) == (expected := visit(alone, steps=30))
    workers = set().union(*(batch["by"] for batch in task.seen))
    assert len(workers) > 1 and os.getpid() not in workers
    (tmp_path / "die").touch()
    assert visit(helped, steps=30) == expected


def test_a_tasks_collate_is_used_for_tensors_too(tmp_path):
    source = MLP + "def collate(samples): return torch.ones(2, 5), torch.tensor([1, 2])"
    learner, task = make_learner(tmp_path, source)
    visit(learner)
    assert task.seen[-1][1].tolist() == [1, 2]


def test_a_data_set_larger_than_the_memory_cap_trains(tmp_path):
    cap_bytes = 4 * 2**30
    with (tmp_path / "rows").open("wb") as rows:
        rows.truncate(4 * cap_bytes)  # sparse, so it takes no disk
    (task := tmp_path / "large.py").write_text(
        HEAD + MLP + "import numpy\n"
        "def train_data(data):\n"
        "    rows = numpy.memmap(data / 'rows', 'f4', 'r').reshape(-1, 2**14)[:, :5]\n"
        "    labels = numpy.arange(len(rows)) % 3\n"
        "    return torch.utils.data.StackDataset(rows, labels)"
    )
    rwpeer(
        *["run", "--task", task, "--peers", 2, "--updates", 10, "--holdout", 0.001],
        *["--out", tmp_path / "out"],
        limits=[(resource.RLIMIT_DATA, cap_bytes)],
    )
    assert sum(result_of(tmp_path / "out")["visits"].values()) > 1


def test_a_sample_is_held_out_or_trained_on_and_stays_so_as_data_is_appended(tmp_path):
    def sides(count):
        source = MLP + f"def train_data(data): return TensorDataset(torch.arange({count}))"
        data = make_learner(tmp_path, source, holdout=None)[0].data
        parts = [[part(peer) for peer in (0, 1)] for part in (data.training, data.testing)]
        return [
            {x for s in side for x in next(s.load([np.arange(len(s))], 0))(count)[0].tolist()}
            for side in parts
        ]

    (trained, held), (more_trained, more_held) = sides(1000), sides(1500)
    assert sorted([*trained, *held]) == list(range(1000)) and 70 < len(held) < 130
    assert trained < more_trained and held < more_held


def test_a_data_set_that_numbers_other_classes_is_named(tmp_path):
    def host(classes):
        source = MLP.replace("train_data", "rows") + (
            f"def train_data(data):\n    (own := rows(data)).classes = {classes}\n    return own"
        )
        return make_learner(tmp_path, source)[0]

    trained = visit(host(["cat", "dog", "eel"]))
    copy = Copy(Journey.start(2), trained.weights, schema=trained.schema)
    host(["cat", "dog", "eel"]).visit(0, Visit(0, copy, b"", 1))
    with pytest.raises(VisitError, match="differ from the model's in 'dog'"):
        host(["cat", "eel"]).visit(0, Visit(0, copy, b"", 1))


@pytest.mark.parametrize("share", [0.5, 0.02, 0.001])
def test_a_peers_steps_add_up_to_its_share_of_the_data(tmp_path, share):
    """Also where that is less than one update."""
    source = MLP + "def loss(model, batch): return model[2].bias.sum()"
    learner, _ = make_learner(tmp_path, source, algorithm="localized-sam-tuned", updates=10**9)
    journey = Journey.start(2).after_visit(1, 10**8, round(32 / share) - 32, gradient_norm=1e-9)
    copy = learner.first_copy()._replace(journey=journey)
    steps = learner.settings.rules.visit_steps(journey, 32)
    moved = np.frombuffer(learner.visit(0, Visit(0, copy, b"", steps)).weights, "f4")[-1]
    full_step = 0.038 * (4000 / 10**9) ** 0.4 * 0.12
    distance = np.frombuffer(copy.weights, "f4")[-1] - moved
    assert distance / full_step == pytest.approx(2 * 16 * share, rel=0.02)


def test_the_language_example_learns_with_a_small_stand_in_for_its_model(tmp_path, monkeypatch):
    make_model = """
import transformers as t, tokenizers as k
letters = k.Tokenizer(k.models.BPE({chr(32 + i): i for i in range(95)}, []))
t.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("small")
sizes = dict(vocab_size=95, n_positions=64, n_embd=32, n_layer=1, n_head=2)
t.GPT2LMHeadModel(t.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("small")
"""
    subprocess.run([sys.executable, "-c", make_model], cwd=tmp_path, check=True)
    (tmp_path / "notes.txt").write_text("The pump on the roof has run dry again. " * 200)
    monkeypatch.setenv("LANGUAGE_MODEL", str(tmp_path / "small"))
    example = Path(__file__).parents[1] / "examples/language/run.toml"
    rwpeer("run", example, "--data", tmp_path, "--updates", 60, "--out", tmp_path / "out")
    assert result_of(tmp_path / "out")["test_loss"] < 1  # from 4.6
