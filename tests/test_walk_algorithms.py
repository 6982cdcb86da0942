"""Each walk against its formula, and users' own."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.run_files import load_settings
from peer.errors import RunError, UserError
from peer.learning.vectors import Flattening
from peer.learning.walking.luggage import LogQuantized
from tests.by_hand import PEERS, W0, Run, descended, gradient
from tests.helpers import TINY_TASK, result_of, rwpeer

LION = Path(__file__).parents[1] / "examples" / "lion.py"


@pytest.fixture
def run(tmp_path):
    return partial(Run, tmp_path)


def test_rw_sgd(run):
    done, w = run("rw-sgd"), W0
    for peer in done.path:
        w = w - 0.05 * gradient(w, peer)
    done.ends_at(w)
    assert len(set(done.path)) > 2 and done.result["gradient_evaluations"] == 12


def test_rw_adam(run):
    done, w, m, v = run("rw-adam"), W0, 0, 0
    for peer in done.path:
        g = gradient(w, peer)
        m, v = 0.9 * m + 0.1 * g, v + g * g
        w = w - 0.001 * m / np.sqrt(v + 1e-5)
    done.ends_at(w)


def test_rw_adam_with_averages_is_pytorchs(run):
    done, w = run("rw-adam", second_moment="average", damping=1e-30), torch.tensor(W0)
    optimizer = torch.optim.Adam([w], eps=0)
    for peer in done.path:
        w.grad = torch.tensor(gradient(w.numpy(), peer))
        optimizer.step()
    done.ends_at(w.numpy())


def test_rw_adam_no_momentum(run):
    done, w, v = run("rw-adam-no-momentum"), W0, 0
    for peer in done.path:
        v = v + (g := gradient(w, peer)) ** 2
        w = w - 0.001 * g / np.sqrt(v + 1e-5)
    done.ends_at(w)
    assert done.result["hops"] == 2


def test_walkman(run):
    done, w, beta = run("walkman"), W0, 20
    y, z = [W0] * PEERS, [0] * PEERS
    for i in done.path:
        new_y = w + (z[i] - gradient(y[i], i)) / beta
        new_z = z[i] + beta * (w - new_y)
        w = w + ((new_y - new_z / beta) - (y[i] - z[i] / beta)) / PEERS
        y[i], z[i] = new_y, new_z
    done.ends_at(w)
    done.ends_at(np.mean([y[i] - z[i] / beta for i in range(PEERS)], 0))


def test_walkman_finds_the_optimum_of_the_peers_mean_loss(run):
    w = run("walkman", updates=1000, learning_rate=0.5, evaluations=1).w
    before, after = (np.mean([gradient(at, i) for i in range(PEERS)], 0) for at in (W0, w))
    assert np.linalg.norm(after) < np.linalg.norm(before) / 20


def test_localized_sam(run):
    done, w, v = run("localized-sam", updates=40), W0, [0] * PEERS
    for i in done.path:
        ascent = gradient(w, i)
        g = gradient(w + 0.05 * ascent / np.linalg.norm(ascent), i)
        v[i] = v[i] + g * g
        w = w - 0.001 * g / np.sqrt(v[i] + 1e-5)
    done.ends_at(w)
    assert done.result["gradient_evaluations"] == 80


@pytest.mark.parametrize(
    "one, other, shared",
    [
        (("rw-adam", {"momentum": 0}), "rw-adam-no-momentum", {"local_steps": 3}),
        (("localized-sam", {}), "rw-adam-no-momentum", {"peers": 1, "rho": 0.05}),
    ],
)
def test_one_walk_reduces_to_another(run, one, other, shared):
    run(one[0], **one[1], **shared, batch_size=8).ends_at(run(other, **shared, batch_size=8).w)


def test_one_peer_alone_descends(run):
    run("rw-sgd", peers=1).ends_at(descended(W0, None, 12, 0.05))


@given(st.integers(2, 24), st.integers(0, 2**32 - 1))
def test_a_quantized_v_stays_within_a_step_of_its_logarithm(bits, seed):
    chance = np.random.default_rng(seed)
    v = torch.tensor(chance.lognormal(-5, 4, 31) * (chance.random(31) > 0.2), dtype=torch.float32)
    luggage = LogQuantized(Flattening(v.split([1, 30])), bits)
    luggage.pack(v, chance)
    back, logs = luggage.unpack(), v[v > 0].log()
    assert torch.equal(back == 0, v == 0) and len(luggage.content) == 16 + -(-31 * bits // 8)
    step = (logs.max() - logs.min()) / (2**bits - 2)
    assert (back[v > 0].log() - logs).abs().max() <= step + 1e-5


def test_a_quantized_v_has_no_bias_in_its_logarithm():
    v = torch.tensor([0.0, 6.0] + [1.0] * 20_000).exp()
    luggage = LogQuantized(Flattening([v]), bits=2)
    luggage.pack(v, np.random.default_rng(0))
    logs = luggage.unpack()[2:].log()
    assert set(logs.round().tolist()) == {0, 3} and logs.mean() == pytest.approx(1, abs=0.04)


def test_the_example(run):
    done, w, m = run(LION, options="blend=0.5", updates=30), W0, [0] * PEERS
    for i in done.path:
        g = gradient(w, i)
        w, m[i] = w - 0.001 * np.sign(0.5 * m[i] + 0.5 * g), 0.9 * m[i] + 0.1 * g
    done.ends_at(w)


@pytest.mark.parametrize(
    "algorithm",
    [[LION, "--codec", "delta"], ["walkman"], ["rw-adam", "--moment-bits", 8, "--codec", "delta"]],
    ids=["a user's", "walkman", "rw-adam"],
)
def test_daemons_and_the_simulator_end_on_the_same_bits(tmp_path, algorithm):
    flags = ["--task", TINY_TASK, "--peers", 3, "--updates", 30, "--algorithm", *algorithm]
    for command in ("run", "simulate"):
        rwpeer(command, *flags, "--threads", 1, "--out", tmp_path / command)
    real, simulated = result_of(tmp_path / "run"), result_of(tmp_path / "simulate")
    for key in ("model_sha256", "bytes_sent", "relative_communication", "gradient_evaluations"):
        assert real[key] == simulated[key]


def test_vectors_that_stay_may_be_handed_from_name_to_name(run, tmp_path):
    code = "STAYS = 'a', 'b'\ndef update(s):\n    s.w -= s.b\n    s.b, s.a = s.a, s.gradient()"
    (tmp_path / "late.py").write_text(code)
    w, a, b = W0, 0, 0
    for _ in range(12):
        w, b, a = w - b, a, gradient(w - b)
    run(tmp_path / "late.py", peers=1, local_steps=1).ends_at(w)


def test_what_travels_stays_out_of_the_saved_model(run):
    assert run("rw-adam").state.keys() == {"weight", "bias"}


@pytest.mark.parametrize(
    "code, settings, cause",
    [
        ("x = 1", {}, r"has to define a function update\(s\)"),
        ("def update(s) pass", {}, "SyntaxError"),
        ("STAYS = TRAVELS = 'm'\nupdate = print", {}, "'m' cannot both travel and stay"),
        ("STAYS = ['w']\nupdate = print", {}, "'w' in STAYS cannot be"),
        ("OPTIONS = {'beta': 1}\nupdate = print", {"options": "bet=2"}, "Did you mean 'beta'"),
        ("update = print", {"moment_bits": 4}, "needs a 'v' in the TRAVELS"),
        ("def update(s):\n    s.w -= s.m", {}, r"no 'm': name it .* \(mine.py, line 2\)"),
        ("def update(s):\n    return s.w - 1", {}, "has to change s.w, and return nothing"),
        ("def update(s):\n    s.M = s.w", {}, "s.M would be lost"),
        ("TRAVELS = 't'\ndef update(s):\n    s.t = 1.0", {}, "s.t has to stay a tensor"),
        ("TRAVELS = None\nupdate = print", {}, "None in TRAVELS cannot be"),
        ("OPTIONS = ['a']\nupdate = print", {}, "OPTIONS has to be a dict"),
    ],
)
def test_a_mistake_in_a_users_algorithm_is_named(run, tmp_path, code, settings, cause):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises((UserError, RunError), match=cause):
        run(tmp_path / "mine.py", **settings)


@pytest.mark.parametrize(
    "values, cause",
    [
        ({"algorithm": "rw-sgd", "momentum": 0.9}, "'momentum' is no setting of rw-sgd"),
        ({"algorithm": "local-sgd", "momentum": 0.5}, "no setting of the optimizer sgd"),
        ({"algorithm": "fedavg", "shares": "1,1,1,2"}, "'shares' is no setting of fedavg"),
        ({"algorithm": "fedavg", "codec": "delta"}, "'codec' is no setting of fedavg"),
        ({"algorithm": "fedav"}, "Did you mean 'fedavg'"),
        ({"algorithm": "choco", "compressor": "topk:0.1"}, "Did you mean 'top-k'"),
        ({"algorithm": "choco", "compressor": "quantize:2.5"}, "whole numbers"),
        ({"task": "cifar10", "model": "resnet18"}, "The models of cifar10 are resnet8"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(values, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(None, values)
