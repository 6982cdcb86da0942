"""Each method in rounds against its formula, and against those that it reduces to."""

import heapq
from functools import partial

import numpy as np
import pytest

from orchestrator import checkpoint
from orchestrator.rounds.cohort import Cohort
from peer.catalog import ROUND_ALGORITHMS
from peer.errors import RunError
from tests.by_hand import MATRIX, PEERS, SHARDS, W0, Run, descended, gradient
from tests.helpers import TINY_TASK, records_of, rwpeer

ALL, SIZES = range(PEERS), np.array([len(shard) for shard in SHARDS])
RING = (np.eye(PEERS) + np.roll(np.eye(PEERS), 1, 0) + np.roll(np.eye(PEERS), -1, 0)) / 3


@pytest.fixture
def run(tmp_path):
    return partial(Run, tmp_path)


@pytest.fixture
def samples(monkeypatch):
    """The clients of each round."""
    drawn, sample = [], Cohort.sample
    monkeypatch.setattr(Cohort, "sample", lambda self: drawn.append(sample(self)) or drawn[-1])
    return drawn


def mean(vectors, weights=None):
    return np.average(list(vectors), 0, weights)


def top_k(vector, kept):
    return np.where(np.abs(vector) >= np.sort(np.abs(vector))[-kept], vector, 0)


def test_centralized_is_hes_recipe(run):
    w, m = W0, 0
    for step in range(120):
        rate = 0.5 * min(1, (step + 1) / 2) * (1 if step < 60 else 0.1 if step < 90 else 0.01)
        m = 0.9 * m + 0.1 * (gradient(w) + 1e-4 * w)
        w = w - rate * m
    (done := run("centralized", updates=120)).ends_at(w)
    assert done.result["bytes_sent"] == 0


def test_minibatch_sgd(run, samples):
    done, w = run("minibatch-sgd", clients=2), W0
    for clients in samples:
        w = w - 0.05 * mean(gradient(w, i) for i in clients)
    done.ends_at(w)
    assert len(set(map(tuple, samples))) > 2 and done.result["gradient_evaluations"] == 24


def test_local_sgd_with_a_schedule_for_k(run):
    w = W0
    for steps in (1, 1, 1, 2, 2, 3, 3):
        w = mean(descended(w, i, steps, 0.05) for i in ALL)
    run("local-sgd", local_steps=1, last_local_steps=4, updates=13).ends_at(w)


def test_fedavg_on_the_papers_adam(run, samples):
    done, w, m, v = run("fedavg", clients=3, updates=15, server_learning_rate=2), W0, {}, {}
    for clients in samples:
        models = dict.fromkeys(clients, w)
        for i in clients * 5:
            g = gradient(models[i], i)
            m[i], v[i] = 0.9 * m.get(i, 0) + 0.1 * g, v.get(i, 0) + g * g
            models[i] = models[i] - 0.001 * m[i] / np.sqrt(v[i] + 1e-5)
        w = w + 2 * (mean(models.values(), SIZES[clients]) - w)
    done.ends_at(w)


def test_scaffold(run, samples):
    done, w, c, own = run("scaffold", clients=2, updates=25), W0, 0, [0] * PEERS
    for clients in samples:
        y = {i: descended(w, i, 5, 0.05, c - own[i]) for i in clients}
        new = {i: own[i] - c + (w - y[i]) / (5 * 0.05) for i in clients}
        w, c = mean(y.values()), c + sum(new[i] - own[i] for i in clients) / PEERS
        own = [new.get(i, own[i]) for i in ALL]
    done.ends_at(w)


@pytest.mark.parametrize("algorithm", ["mime", "mime-lite"])
@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_mime(run, samples, algorithm, optimizer):
    done = run(algorithm, clients=2, updates=15, optimizer=optimizer, learning_rate=1e-3)
    w, m, v = W0, 0, 0
    for clients in samples:
        c, y = mean(gradient(w, i) for i in clients), dict.fromkeys(clients, w)
        for i in clients * 5:
            g = gradient(y[i], i) + (c - gradient(w, i)) * (algorithm == "mime")
            scale = np.sqrt(v + 1e-5) if optimizer == "adam" else 1
            y[i] = y[i] - 1e-3 * (0.1 * g + 0.9 * m) / scale
        w, m, v = mean(y.values()), 0.9 * m + 0.1 * c, v + c * c
    done.ends_at(w)


def test_fedbuff(run):
    done = run("fedbuff", buffer_size=3, updates=30)
    takes_s = [0.75 * np.random.default_rng([0, i, 4]).lognormal(0, 0.5) for i in ALL]
    models, buffer, stalest = [W0], [], 0
    jobs = sorted((takes_s[i], i, 0) for i in ALL)
    while len(models) <= 6:
        now_s, i, version = heapq.heappop(jobs)
        stalest = max(stalest, staleness := len(models) - 1 - version)
        change = descended(models[version], i, 5, 0.05) - models[version]
        buffer.append(change / np.sqrt(1 + staleness))
        if len(buffer) == 3:
            models, buffer = [*models, models[-1] + mean(buffer)], []
        heapq.heappush(jobs, (now_s + takes_s[i], i, len(models) - 1))
    done.ends_at(models[-1])
    assert stalest > 1 and done.result["simulated_seconds"] == pytest.approx(now_s)


def test_gossip_on_the_papers_adam(run):
    x, m, v = np.array([W0] * PEERS), 0, 0
    for _ in range(12):
        g = np.array([gradient(x[i], i) for i in ALL])
        m, v = 0.9 * m + 0.1 * g, v + g * g
        x = RING @ (x - 0.001 * m / np.sqrt(v + 1e-5))
    run("gossip").ends_at(x.mean(0))


def test_gossip_with_one_peer_at_a_time(run):
    x = np.array([W0] * PEERS)
    for offset in (1, 2) * 6:
        x = np.array([descended(x[i], i, 1, 0.05) for i in ALL])
        x = (x + np.roll(x, offset, 0)) / 2
    done = run("gossip", optimizer="sgd", topology="exponential", mixing="one-peer")
    done.ends_at(x.mean(0))
    assert done.result["relative_communication"] == PEERS
    assert 2 <= run("gossip", mixing="one-peer").result["relative_communication"] <= PEERS


def test_choco(run):
    x = public = np.array([W0] * PEERS)
    for _ in range(12):
        x = np.array([descended(x[i], i, 1, 0.05) for i in ALL])
        public = public + [top_k(each, 7) for each in x - public]
        x = x + 0.3 * (RING @ public - public)
    (done := run("choco")).ends_at(x.mean(0))
    assert done.result["bytes_sent"] == 12 * 8 * (7 * 8 + 7)  # values, and places of 7 bits


def test_top_k_with_error_feedback(run):
    w, errors = W0, np.zeros((PEERS, len(W0)))
    for _ in range(12):
        errors += [gradient(w, i) for i in ALL]
        errors -= (sent := np.array([top_k(each, 13) for each in errors]))
        w = w - 0.05 * sent.mean(0)
    run("minibatch-sgd", compressor="top-k:0.2").ends_at(w)


def test_quantization_with_error_feedback(run):
    w, errors = W0, np.zeros((PEERS, len(W0)))
    for turn in range(12):
        errors += [gradient(w, i) for i in ALL]
        sent = np.empty_like(errors)
        for i in ALL:
            chance = np.random.default_rng([0, turn, i, turn + 1, 2])
            for part in (slice(MATRIX), slice(MATRIX, None)):
                u = errors[i, part]
                levels = np.floor(3 * u / np.abs(u).max() + chance.random(len(u), np.float32))
                sent[i, part] = levels * np.linalg.lstsq(levels[:, None], u)[0]
        errors, w = errors - sent, w - 0.05 * sent.mean(0)
    (done := run("minibatch-sgd", compressor="quantize:3")).ends_at(w)
    assert done.result["bytes_sent"] == 12 * PEERS * (W0.nbytes + 2 * 8 + 25)


def test_powersgd(run):
    w, error, q = W0, 0, np.random.default_rng([0, 0]).normal(size=(12, 2))
    for _ in range(12):
        g = mean(gradient(w, i) for i in ALL)
        m = g[:MATRIX].reshape(5, 12) + error
        p = np.linalg.svd(m @ q, full_matrices=False).U  # any orthonormal basis gives the same
        q = m.T @ p
        error, w = m - p @ q.T, w - 0.05 * np.concatenate([(p @ q.T).ravel(), g[MATRIX:]])
    run("minibatch-sgd", compressor="powersgd:2").ends_at(w)


SGD, ONE_STEP = {"optimizer": "sgd"}, {"local_steps": 1}
REDUCTIONS = {
    "one local step": (("local-sgd", ONE_STEP), ("minibatch-sgd", {})),
    "fedavg of equals": (("fedavg", SGD), ("local-sgd", {})),
    "scaffold of one step": (("scaffold", ONE_STEP), ("minibatch-sgd", {})),
    "mime-lite on SGD": (("mime-lite", SGD), ("local-sgd", {})),
    "gossip among all": (("gossip", SGD | {"topology": "complete"}), ("minibatch-sgd", {})),
    "exact choco": (("choco", {"compressor": "none", "consensus_step": 1}), ("gossip", SGD)),
    "fedbuff in step": (("fedbuff", {"pace_spread": 0, "buffer_size": 4}), ("local-sgd", {})),
    "all of top-k": (("fedavg", {"compressor": "top-k:1"}), ("fedavg", {})),
    "full rank": (("fedavg", {"compressor": "powersgd:5"}), ("fedavg", {})),
}


@pytest.mark.parametrize("one, other", REDUCTIONS.values(), ids=REDUCTIONS)
def test_one_method_reduces_to_another(run, one, other):
    shared = {"partition": "similarity:0", "batch_size": 8, "updates": 15}
    run(one[0], **one[1], **shared).ends_at(run(other[0], **other[1], **shared).w)


def test_whole_batches_make_three_methods_one(run):
    w = descended(W0, None, 12, 0.05)
    run("centralized", **SGD, schedule="constant", weight_decay=0).ends_at(w)
    run("fedavg", **SGD, **ONE_STEP).ends_at(w)
    run("mime", **SGD, **ONE_STEP, partition="uniform", batch_size=5).ends_at(w)


HOPS = 19 / 20  # none follows the last of twenty visits


@pytest.mark.parametrize(
    "algorithm, settings, per_update",
    [
        ("rw-sgd", {"updates": 20}, HOPS),
        ("walkman", {"updates": 20}, HOPS),
        ("rw-adam", {"updates": 20}, 3 * HOPS),
        ("rw-adam-no-momentum", {"updates": 100}, 2 / 5 * HOPS),
        ("rw-adam-no-momentum", {"updates": 100, "moment_bits": 16}, (1 + 146 / 520) / 5 * HOPS),
        ("localized-sam", {"updates": 100}, 1 / 5 * HOPS),
        ("fedavg", {"updates": 10}, 8 / 5),
        ("scaffold", {"updates": 10}, 16 / 5),
        ("gossip", {"updates": 2}, 2 * 20),
        ("gossip", {"updates": 2, "topology": "expander"}, 3 * 20),
        ("gossip", {"updates": 2, "topology": "exponential"}, 5 * 20),
    ],
)
def test_communication_is_that_of_table_1(run, algorithm, settings, per_update):
    result = run(algorithm, peers=20, partition="uniform", **settings).result
    assert result["relative_communication"] == pytest.approx(per_update)
    assert result["bytes_sent"] == pytest.approx(per_update * settings["updates"] * W0.nbytes)
    if algorithm == "gossip":
        assert result["busiest_communication"] == per_update / 20


@pytest.mark.parametrize("algorithm", ROUND_ALGORITHMS)
def test_an_interrupted_run_goes_on_to_the_same_bits(run, monkeypatch, algorithm):
    monkeypatch.setattr(checkpoint, "_MIN_GAP_S", 0)
    monkeypatch.setattr(checkpoint, "_MAX_SHARE_OF_TIME", 1e9)
    settings = {"task": str(TINY_TASK), "batch_size": 16, "updates": 40, "peers": 6}
    if "compressor" in ROUND_ALGORITHMS[algorithm].keys:
        settings["compressor"] = "powersgd:1"
    seen = []

    def interrupt(tally):
        if tally.visit["updates"] >= 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(algorithm, interrupt, "cut", **settings)
    cut = run(algorithm, lambda tally: seen.append(tally.visit["updates"]), "cut", **settings)
    whole = run(algorithm, **settings)
    assert min(seen) == 30 and whole.state["1.running_var"].std() > 0
    for key in ("model_sha256", "bytes_sent", "gradient_evaluations", "visits"):
        assert cut.result[key] == whole.result[key]
    assert len(records_of(cut.folder, "visit")) == whole.result["rounds"]


def test_a_run_ends_in_the_round_that_reaches_its_target(run):
    done = run("local-sgd", target_accuracy=0.6, updates=500)
    *before, last = [each["test_accuracy"] for each in records_of(done.folder, "evaluation")]
    assert max(before) < 0.6 <= last and done.result["rounds"] == len(before) + 1
    assert done.result["reached_target"]
    assert run("local-sgd", target_accuracy=1).result["reached_target"] is False


def test_a_diverging_run_says_so(run):
    with pytest.raises(RunError, match="learning rate too high"):
        run("local-sgd", learning_rate=1e200, weight_decay=1)


def test_hosts_refuse_a_method_in_rounds(tmp_path):
    for command in (["run", "--out", tmp_path / "a"], ["init", tmp_path / "a"]):
        refusal = rwpeer(*command, "--algorithm", "fedavg", status=2).stderr
        assert "only `rwpeer simulate` runs it" in refusal and not (tmp_path / "a").exists()
