"""`run` and `simulate`, from the command line."""

import os
import resource
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from benchmarks.fleet import RWPEER
from tests import tiny_task
from tests.helpers import contents, records_of, result_of, rwpeer, wait_for

SAME_IN_BOTH = [
    "model_sha256",
    "hops",
    "bytes_sent",
    "visits",
    "test_loss",
    "reroutes",
    "takeovers",
]
WIDE_MODEL_BYTES = 4 * (400 + 320 + 243) + 8


def assert_same(one, other):
    assert {k: result_of(one)[k] for k in SAME_IN_BOTH} == {
        k: result_of(other)[k] for k in SAME_IN_BOTH
    }


@pytest.fixture
def start_run():
    runs = []

    def start(*arguments, subcommand="run"):
        command = [RWPEER, subcommand, *map(str, arguments)]
        runs.append(
            psutil.Popen(command, start_new_session=True, stdout=subprocess.PIPE, text=True)
        )
        return runs[-1]

    yield start
    for run in runs:
        if run.poll() is None:
            os.killpg(run.pid, signal.SIGKILL)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_with_no_argument_four_peers_learn_digits(tmp_path):
    done = rwpeer("run", cwd=tmp_path)
    (out,) = tmp_path.glob("runs/*")
    result = result_of(out)
    assert result["test_accuracy"] >= 0.95
    assert 0 < result["bytes_sent"] < result["hops"] * 4 * 9930 / 6  # of the weights in float32
    assert result["final_bytes_sent"] == 3 * 4 * 9930
    assert result["relative_communication"] == 37 / 600
    assert result["hardware"]["threads"] == 1
    assert Counter(visit["peer"] for visit in records_of(out, "visit")) == result["visits"]
    assert [r["updates"] // 60 for r in records_of(out, "evaluation")] == list(range(1, 11))
    assert all(word in done.stderr for word in ("at peer-", "loss", "accuracy", "sent", "left"))

    check = textwrap.dedent(done.stdout.partition("To load it:")[2]) + (
        "from peer.tasks.digits import test_data\n"
        "x, y = test_data(None).tensors\n"
        "print((net(x).argmax(1) == y).double().mean().item())"
    )
    accuracy = subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path)
    assert float(accuracy) == pytest.approx(result["test_accuracy"])

    rwpeer("simulate", "--out", tmp_path / "simulated")
    assert_same(out, tmp_path / "simulated")
    rwpeer("export", out / "peers/peer-2", "--out", tmp_path / "exported")
    assert (tmp_path / "exported").read_bytes() == (out / "model.safetensors").read_bytes()

    before = contents(out)
    assert rwpeer("run", cwd=tmp_path).stdout == done.stdout
    assert "seed is 0 there and 1 here" in rwpeer("run", "--out", out, "--seed", 1, status=2).stderr
    assert contents(out) == before
    (out / "model.safetensors").unlink()
    assert "`rwpeer export`" in rwpeer("run", "--out", out, status=2).stderr
    assert len(contents(out)) == len(before) - 1


@pytest.mark.parametrize("algorithm", ["localized-sam-tuned", "fedavg"])
def test_a_simulation_scores_the_model_on_all_peers_training_data(tmp_path, task, algorithm):
    task.write_text(task.read_text().replace("samples(100,", "samples(301,"))  # so all 240 count
    how = ["--algorithm", algorithm, "--partition", "dirichlet:0.5", "--precision", "float32"]
    rwpeer("simulate", "--task", task, *how, "--updates", 200, "--out", out := tmp_path / "r")
    net, (inputs, labels) = tiny_task.model().eval(), tiny_task.train_data(None).tensors
    net.load_state_dict(load_file(out / "model.safetensors"))
    scores = [record["train_accuracy"] for record in records_of(out, "evaluation")]
    assert len(scores) > 5 and scores[0] < scores[-1]
    assert scores[-1] == pytest.approx((net(inputs).argmax(1) == labels).double().mean().item())


@pytest.mark.parametrize(
    "how", ["--algorithm=localized-sam", "--walk=non-backtracking", "--walk=self-repellent"]
)
def test_run_and_simulate_agree_with_stays_empty_peers_and_a_short_last_visit(tmp_path, task, how):
    task.write_text(task.read_text().replace("8", "80"))  # large enough for the codec
    (tmp_path / "edges").write_text("0 1\n1 2\n2 0\n2 3\n3 4\n4 5\n")
    flags = ["--task", task, "--topology", tmp_path / "edges", "--partition", "dirichlet:0.01"]
    flags += ["--threads", 2] if "repellent" in how else []  # OpenMP has to survive the forks
    for command in ("run", "simulate"):
        done = rwpeer(command, *flags, how, "--updates", 403, "--out", tmp_path / command)
    assert_same(tmp_path / "run", tmp_path / "simulate")
    result = result_of(tmp_path / "run")
    assert result["updates"] == 403
    if "algorithm" in how:
        assert sum(result["visits"].values()) == 81
        assert result["bytes_sent"] == result["hops"] * WIDE_MODEL_BYTES
    else:
        assert result["bytes_sent"] < result["hops"] * WIDE_MODEL_BYTES / 2
    assert f"has not seen the data of {result['unseen'][0]}" in done.stdout


def test_a_run_interrupted_in_any_way_ends_where_simulate_does(tmp_path, task, start_run):
    flags, out = ["--task", task, "--peers", 5, "--updates", 1200], tmp_path / "run"
    rwpeer("simulate", *flags, "--out", tmp_path / "simulate")
    (task.parent / "slow").touch()
    interruptions = [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ]
    for send, number in interruptions:
        goal = len(records_of(out, "visit")) + 10
        run = start_run(*flags, "--out", out)
        wait_for(lambda goal=goal: len(records_of(out, "visit")) >= goal)
        daemons = run.children()
        assert len(daemons) == 5
        listening = {
            c.laddr.ip for d in daemons for c in d.net_connections() if c.status == "LISTEN"
        }
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"} and listening
        if number == signal.SIGINT:
            assert "already using" in rwpeer("run", *flags, "--out", out, status=2).stderr
        send(run.pid, number)
        assert run.wait(10) == (-number if number == signal.SIGKILL else 130)
        wait_for(lambda daemons=daemons: all(map(is_gone, daemons)), timeout_s=10)
    (task.parent / "slow").unlink()
    rwpeer("run", *flags, "--out", out)
    assert_same(out, tmp_path / "simulate")
    assert [visit["updates"] for visit in records_of(out, "visit")] == list(range(16, 1201, 16))


def test_a_killed_simulation_goes_on_from_its_checkpoint(tmp_path, task, start_run):
    task.write_text(task.read_text().replace("8", "80"))  # large enough for the codec
    flags = ["--task", task, "--peers", 6, "--partition", "dirichlet:0.05", "--updates", 500]
    whole, out = tmp_path / "whole", tmp_path / "out"
    rwpeer("simulate", *flags, "--out", whole)
    (task.parent / "slow").touch()
    run = start_run(*flags, "--out", out, subcommand="simulate")
    wait_for((out / "checkpoint/visit").exists)
    run.kill()
    assert run.wait(10) == -signal.SIGKILL
    (task.parent / "slow").unlink()
    done = records_of(out, "visit")[-1]["updates"]
    rwpeer("simulate", *flags, "--out", out)
    assert_same(out, whole)
    assert result_of(out)["lost_updates"] < done
    assert len(records_of(out, "visit")) == len(records_of(whole, "visit"))
    assert not (out / "checkpoint").exists()


def test_a_run_outlives_one_of_its_daemons(tmp_path, task, start_run):
    (task.parent / "slow").touch()
    run = start_run(
        "--task", task, "--updates", 300, "--failure-timeout-s", 1, "--out", tmp_path / "o"
    )
    wait_for(lambda: records_of(tmp_path / "o", "visit"))
    run.children()[1].kill()
    assert "its daemon ended with status -9" in run.communicate(timeout=60)[0]
    assert result_of(tmp_path / "o")["updates"] == 300


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_visit_that_fails_everywhere_stops_the_run_and_frees_the_folder(tmp_path, task, command):
    (task.parent / "raise").touch()
    done = rwpeer(command, "--task", task, "--out", tmp_path / "out", status=1)
    assert "fails on every peer" in done.stderr
    assert "ValueError: the sensor file is garbled (tiny.py, line" in done.stderr
    if command == "run":
        assert "Traceback" in (tmp_path / "out/peers/peer-0/daemon.log").read_text()
    (task.parent / "raise").unlink()
    rwpeer(command, "--task", task, "--updates", 10, "--out", tmp_path / "out")


def test_a_run_whose_disk_cannot_hold_a_visit_stops_and_says_so(tmp_path, task):
    task.write_text(task.read_text().replace("8", "20000"))  # 880 kB, and 1.7 MB with v
    done = rwpeer(
        *["run", "--task", task, "--failure-timeout-s", 0.3, "--out", tmp_path / "out"],
        limits=[(resource.RLIMIT_FSIZE, 1_200_000)],
        status=1,
    )
    assert "it cannot store the model: File too large" in done.stderr


def test_a_task_with_modules_beside_it(tmp_path, task):
    helper, out = task.with_name("shapes.py"), tmp_path / "out"
    helper.write_text("WIDTH = 8")
    task.write_text("from shapes import WIDTH\n" + task.read_text().replace("8", "WIDTH"))
    flags = ["--task", task, "--updates", 10]
    snippet = rwpeer("simulate", *flags, "--out", out).stdout.partition("To load it:")[2]
    subprocess.run([sys.executable, "-c", textwrap.dedent(snippet)], check=True)
    rwpeer("init", tmp_path / "net", *flags)
    assert (tmp_path / "net/peer-3/shapes.py").read_text() == "WIDTH = 8"
    other = rwpeer("simulate", *flags, "--precision", "float32", "--out", out, status=2)
    assert "precision is auto there" in other.stderr
    helper.write_text("WIDTH = 9")
    assert "task_sha256" in rwpeer("simulate", *flags, "--out", out, status=2).stderr


def test_bad_test_code_is_found_before_the_training_or_does_not_cost_it(tmp_path, task):
    source, flags = task.read_text(), ["--task", task, "--updates", 50, "--out", tmp_path / "out"]
    task.write_text(source + "def metrics(model, batch): return 1 / 0")
    assert "ZeroDivisionError" in rwpeer("simulate", *flags, status=2).stderr
    assert not (tmp_path / "out").exists()
    task.write_text(source + "def metrics(model, batch): return {'odd': 1 / (len(batch[1]) - 4)}")
    assert "ZeroDivisionError" in rwpeer("simulate", *flags, "--batch-size", 32).stdout
    assert result_of(tmp_path / "out")["updates"] == 50


def test_a_simulation_waits_for_the_only_peers_with_data(tmp_path, task):
    flags = ["--task", task, "--updates", 100, "--peers", 9, "--partition", "dirichlet:0.001"]
    rwpeer("simulate", *flags, "--out", tmp_path / "calm")
    holders = [name for name, count in result_of(tmp_path / "calm")["visits"].items() if count]
    outages = ",".join(f"{name}@1-60" for name in holders)
    rwpeer("simulate", *flags, "--outages", outages, "--out", tmp_path / "out")
    assert result_of(tmp_path / "out")["simulated_seconds"] > 60


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_staged_outages_are_survived_and_counted(tmp_path, task, command):
    (task.parent / "slow").touch()
    flags = "--peers 7 --updates 400 --failure-timeout-s 0.5 --offline-share 0.3 --mean-down-s 1"
    flags += " --simulated-update-s 0.02 --outages peer-0@0.02"
    done = rwpeer(command, "--task", task, *flags.split(), "--out", tmp_path / "out")
    result = result_of(tmp_path / "out")
    assert (result["updates"], sum(result["visits"].values())) == (400, 25)
    assert result["visits"]["peer-0"] <= 3
    assert result["reroutes"] > 0
    assert (
        f"takeovers: {result['takeovers']}, lost updates: {result['lost_updates']}" in done.stdout
    )


def test_simulated_outages_repeat_exactly_and_count_what_a_death_costs(tmp_path, task):
    # The first visit ends after 5 s, and its successor dies two updates into the second.
    flags = "--peers 3 --updates 50 --simulated-update-s 1 --outages peer-1@7.5-60,peer-2@7.5-9"
    flags += " --local-steps 5"
    for name in "ab":
        rwpeer("simulate", "--task", task, *flags.split(), "--out", tmp_path / name)
    assert_same(tmp_path / "a", tmp_path / "b")
    assert result_of(tmp_path / "a")["lost_updates"] == 2


def test_the_example_task_learns(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "spirals.toml"
    rwpeer("simulate", example, "--out", tmp_path)
    assert result_of(tmp_path)["test_accuracy"] > 0.95
