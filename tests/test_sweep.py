"""Sweep files, and their cells in processes and on a real Ray."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fleet import RWPEER
from orchestrator.launcher import reserve_port
from orchestrator.sweeps.folder import read_index
from orchestrator.sweeps.grid import read_grid
from orchestrator.sweeps.snapshots import restore
from orchestrator.sweeps.sweep import Sweep
from peer.errors import UserError
from peer.learning.learner import Learner
from peer.settings import parse_settings
from peer.tasks.task import Task
from tests.helpers import contents, records_of, result_of, rwpeer, wait_for

EXPERIMENTS = sorted((Path(__file__).parents[1] / "experiments").glob("*.toml"))
TINY = 'task = "task/tiny.py"\nbatch_size = 16\n'
METHODS = TINY + 'updates = 30\nseeds = 2\n[grid]\nalgorithm = ["localized-sam-tuned", "fedavg"]'


@pytest.fixture
def write(tmp_path, task):
    def write(text):
        (file := tmp_path / "sweep.toml").write_text(text)
        return file

    return write


def values_of(file, *keys, reduced=False, **flags):
    jobs = Sweep(read_grid(file, flags, reduced)).jobs
    return [tuple(job.cell.values.get(key) for key in keys) for job in jobs]


def results_of(out):
    cells = read_index(out).cells
    return {each.about: result_of(out / "cells" / each.cell) for each in cells if not each.error}


def figures_of(out):
    keys = ("model_sha256", "test_loss", "bytes_sent", "gradient_evaluations", "visits")
    return {about: [result[key] for key in keys] for about, result in results_of(out).items()}


def test_a_grid_is_crossed_with_seeds_and_each_run_stands_once(write):
    file = write("""
        Seeds = [3, 5]
        [GRID]
        graph = [{topology = "ring", peers = 5}, {Topology = "Expander", peers = 6}]
        algorithm = ["rw-sgd", "rw-adam"]
        Second-Moment = ["sum", "average"]
        batch_size = 7
    """)
    methods = [("rw-sgd", None), ("rw-adam", "sum"), ("rw-adam", "average")]
    assert values_of(file, "seed", "topology", "peers", "algorithm", "second_moment") == [
        (seed, *graph, *method)
        for seed in (3, 5)
        for graph in (("ring", 5), ("expander", 6))
        for method in methods
    ]


def test_the_reduced_size_overrides_the_file_and_a_flag_both(write):
    file = write("""
        updates = 900
        seeds = 2
        grid = {peers = [5, 6], case = [{rho = 0.1, updates = 800}]}
        tune.learning_rate = [1, 2]
        [reduced]
        updates = 90
        seeds = 1
        grid.peers = [3]
    """)
    assert values_of(file, "updates", "peers", "rho", reduced=True) == [(90, 3, 0.1)]
    assert values_of(file, "updates", "peers", "seed", peers="9", seed="4") == [(800, "9", 4)]
    assert not Sweep(read_grid(file, {"learning_rate": "3"}, False)).trials


def test_an_algorithm_flag_picks_among_the_methods(write):
    file = write('grid.m = [{name = "A", algorithm = "rw-sgd", rho = 1}, {algorithm = "walkman"}]')
    for algorithm, name, rho in (("rw-sgd", "A", 1), ("walkman", "", None), ("mime", "", None)):
        (job,) = Sweep(read_grid(file, {"algorithm": algorithm}, False)).jobs
        assert (job.listed.name, job.cell.values.get("rho")) == (name, rho)


@pytest.mark.parametrize(
    ("flag", "lacking"),
    [
        ({"algorithm": "rw-sgd"}, "second_moment"),
        ({"optimizer": "sgd"}, "second_moment"),
        ({"task": "digits"}, "model"),
    ],
)
def test_a_flag_drops_the_files_settings_that_it_outdates_but_no_other_flag(write, flag, lacking):
    values = {"model": "resnet8", "second_moment": "average"}
    file = write("""
        task = "cifar10"
        model = "resnet8"
        grid = {algorithm = ["fedavg"], second_moment = ["average"]}
    """)
    (point,) = read_grid(file, flag, False).points
    assert values.keys() - point.values.keys() == {lacking}
    with pytest.raises(UserError, match=f"'{lacking}' is no setting"):
        read_grid(file, flag | {lacking: values[lacking]}, False)


@pytest.mark.parametrize("flag", [{"algorithm": "rw-sgd"}, {"task": "digits"}, {"peers": 4}])
def test_a_flag_does_not_hide_a_setting_that_was_stray_in_the_file(write, flag):
    file = write("""
        task = "cifar10"
        moment_bits = 8
        grid.algorithm = ["rw-sgd", "walkman"]
    """)
    with pytest.raises(UserError, match="'moment_bits' is no setting of rw-sgd"):
        read_grid(file, flag, False)


def test_the_limit_counts_the_cells_that_a_flag_picks(write):
    file = write(f"""
        grid.algorithm = ["rw-sgd", "walkman", "rw-adam"]
        grid.updates = {[*range(1, 85)]}
        grid.batch_size = {[*range(1, 85)]}
    """)
    with pytest.raises(UserError, match="past the limit"):
        read_grid(file, {}, False)
    assert len(read_grid(file, {"algorithm": "walkman"}, False).points) == 84 * 84


def test_options_are_varied_one_by_one(write, task):
    file = write("""
        options = {A = 1, b = 2}
        tune.options.c = [5, 6]
        [grid]
        algorithm = ["task/tiny.py", "rw-sgd"]
        options.b = [3, 4]
    """)
    assert values_of(file, "options") == [({"A": 1, "b": b, "c": 5},) for b in (3, 4)] + [(None,)]


@given(st.dictionaries(st.sampled_from(["peers", "updates", "rho"]), st.lists(st.integers(1, 4))))
def test_a_grid_has_a_cell_for_each_distinct_combination(axes):
    with tempfile.TemporaryDirectory() as folder:
        lines = (f"{key} = {[*values, 1]}" for key, values in axes.items())
        (file := Path(folder, "s.toml")).write_text("\n".join(["[grid]", *lines]))
        cells = values_of(file, *axes)
    assert len(cells) == len(set(cells))
    assert [set(column) for column in zip(*cells, strict=True)] == [{*v, 1} for v in axes.values()]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("[grid]\nalgoritm = ['a']", "unknown setting 'algoritm'. Did you mean 'algorithm'"),
        ("[gird]\nrho = [1]", "Did you mean 'grid'"),
        ("rho = [0, 1]", r"'rho' has several values, so it belongs under \[grid\]"),
        ("[grid]\nrho = []", "'rho' in .grid. is empty"),
        ("[tune]\nrho = []", "'rho' in .tune. is empty"),
        ("grid = 3", "has to be a section"),
        ("seeds = 0", "give their number"),
        ("seeds = [0.5]", "give their number"),
        ("figure = 'speed'", "'figure' is test_NAME or one of"),
        ("[grid]\ncase = [{seed = 1}]", "'seeds' stands at the top"),
        ("[grid]\nrho = [0, -1]", "In the cell with rho = -1, seed = 0: rho = -1"),
        ("peers = 5\n[grid]\ntopology = ['ring', 'expander']", "expander of 5 peers cannot"),
        ("clients = 2\n[grid]\nalgorithm = ['rw-sgd']", "'clients' is no setting of rw-sgd"),
        ("grid.m = [{algorithm = 'rw-sgd', momentum = 0.9}, {algorithm = 'rw-adam'}]", "of rw-sgd"),
        ("grid.g = [{name = 'small', peers = 2}]", "'name' labels a method"),
        ("holdout = 0\n[tune]\nrho = [0, 1]", "`holdout` cannot be 0"),
        ("seeds = 1000000000000", "past the limit of 20,000"),
        (f"seeds = 300\n[grid]\nupdates = {[*range(1, 300)]}", "past the limit of 20,000"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(write, text, cause):
    with pytest.raises(UserError, match=cause):
        values_of(write(text))


@pytest.mark.parametrize("file", EXPERIMENTS, ids=lambda file: file.stem)
def test_each_experiment_has_a_full_and_a_smaller_size(file):
    def samples(reduced):
        cells = (job.cell for job in Sweep(read_grid(file, {}, reduced)).jobs)
        return sum(cell.updates * cell.values.get("batch_size", 128) for cell in cells)

    assert samples(reduced=False) > samples(reduced=True) > 0


def test_a_cell_is_the_run_that_simulate_makes_and_is_made_once(write, tmp_path, task):
    out = tmp_path / "out"
    done = rwpeer("sweep", write(METHODS), "--out", out)
    flags = ["--task", task, "--batch-size", 16, "--updates", 30, "--algorithm", "fedavg"]
    rwpeer("simulate", *flags, "--seed", 1, "--threads", 1, "--out", tmp_path / "alone")
    alone, results = result_of(tmp_path / "alone"), results_of(out)
    assert results["algorithm = fedavg, seed = 1"]["model_sha256"] == alone["model_sha256"]
    assert len({result["model_sha256"] for result in results.values()}) == 4
    mean = sum(100 * r["test_accuracy"] / 2 for r in results.values() if "rounds" in r)
    assert f"| {mean:.1f}" in next(line for line in done.stdout.split("\n") if "fedavg" in line)
    before = contents(out / "cells")
    assert "2 to run, 4 done" in rwpeer("sweep", write(METHODS), "--out", out, "--seeds", 3).stderr
    assert contents(out / "cells").items() > before.items()
    refusal = rwpeer("sweep", write(METHODS), "--out", tmp_path / "alone", status=2).stderr
    assert "holds something else" in refusal


def test_failing_cells_leave_the_others_and_are_tried_again(write, tmp_path, task):
    for trouble in ("raise", "die", "empty"):
        (tmp_path / trouble).mkdir()
        (tmp_path / trouble / f"{trouble}.py").write_text(task.read_text())
        (tmp_path / trouble / trouble).touch()
    tasks = ["raise/raise.py", "die/die.py", "empty/empty.py", "task/tiny.py"]
    command = ("sweep", write(f"updates = 10\n[grid]\ntask = {tasks}"), "--out", tmp_path / "out")
    assert "3 of 4 cells failed" in rwpeer(*command, status=1).stderr
    raised, died, empty, sound = (each.error for each in read_index(tmp_path / "out").cells)
    assert "garbled" in raised and "exited with 137" in died and "is empty" in empty and not sound
    for trouble in ("raise", "die", "empty"):
        (tmp_path / trouble / trouble).unlink()
    assert "3 to run, 1 done" in rwpeer(*command).stderr
    assert len({result["model_sha256"] for result in results_of(tmp_path / "out").values()}) == 1


def test_tuning_sees_no_test_data_and_takes_the_best(write, tmp_path, task):
    text = TINY + 'algorithm = "rw-sgd"\nupdates = 40\nseeds = 2\n'
    rwpeer("sweep", write(text + "tune.learning_rate = [1e-6, 0.2, 1e-5]"), "--out", tmp_path / "o")
    for trial in read_index(tmp_path / "o").trials:
        result = result_of(tmp_path / "o" / "cells" / trial.cell)
        assert result["settings"]["seed"] > 1 and 10 < result["metrics"]["overall"]["samples"] < 40
        assert result["test_loss"] == pytest.approx(result["metrics"]["overall"]["loss"], rel=1e-4)
    settings = [result["settings"] for result in results_of(tmp_path / "o").values()]
    assert [(s["learning_rate"], s["validation"]) for s in settings] == [(0.2, False)] * 2
    more = rwpeer("sweep", tmp_path / "sweep.toml", "--out", tmp_path / "o", "--seeds", 3).stderr
    assert "Tuning: 0 to run" in more and "Cells: 1 to run" in more


def test_a_point_whose_trials_all_fail_does_not_run(write, tmp_path, task):
    task.with_name("raise").touch()
    done = rwpeer("sweep", write(TINY + "tune.rho = [0, 1]"), "--out", tmp_path / "o", status=1)
    assert "all their trials failed" in done.stderr and not read_index(tmp_path / "o").cells


def test_validation_never_meets_a_holdout_that_is_the_test_data(task):
    task.write_text(task.read_text().replace("def test_data", "def other_data"))

    def parts(validation):
        settings = parse_settings({"task": str(task), "validation": validation})
        data = Learner(Task(settings), settings, 4).data
        return [{*samples._indices} for samples in (data.pooled, data.test)]

    (trained, tested), (tuned_on, validated) = parts(False), parts(True)
    assert tested and validated and not tuned_on & validated and tuned_on | validated == trained


def checkpoints(out):
    return list(out.glob("cells/*/checkpoint/[!.]*"))


def assert_resumes_within_a_run(write, tmp_path, task, interrupt, *flags):
    """The first visit keeps its record, which a new start would write anew."""
    file, out = write(TINY + "updates = 800\nlocal_steps = 5"), tmp_path / "out"
    (slow := task.with_name("slow")).touch()
    sweep = psutil.Popen([RWPEER, "sweep", file, "--out", out, *flags], stderr=subprocess.PIPE)
    try:
        wait_for(lambda: checkpoints(out) or sweep.poll() is not None)
        assert sweep.poll() is None, sweep.stderr.read().decode()
        (cell,) = out.glob("cells/*")
        first = records_of(cell, "visit")[0]
        task.with_name("hold").touch()
        wait_for(task.with_name("held").exists)
        slow.unlink()
        interrupt(sweep, task.with_name("hold").unlink)
        log = sweep.communicate(timeout=60)[1].decode()
    finally:
        with suppress(psutil.NoSuchProcess):
            sweep.kill()
    rwpeer("sweep", file, "--out", out)
    rwpeer("sweep", file, "--out", tmp_path / "whole")
    assert figures_of(out) == figures_of(tmp_path / "whole") and not checkpoints(out)
    assert records_of(cell, "visit")[0] == first
    return log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_resumes_within_a_run(write, tmp_path, task, number):
    def interrupt(sweep, release):
        family = sweep.children(recursive=True)
        assert any(each.ppid() != sweep.pid for each in family)  # the cell
        sweep.send_signal(number)
        assert sweep.wait(30) == (130 if number == signal.SIGTERM else -number)
        release()
        wait_for(lambda: not any(map(is_alive, family)))

    assert_resumes_within_a_run(write, tmp_path, task, interrupt)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_snapshot_writes_nothing_outside_its_folder(tmp_path):
    restore({"../a": b"1", "checkpoint/../../b": b"2", "run.json": b"3"}, tmp_path / "cell")
    assert contents(tmp_path) == {tmp_path / "cell" / "run.json": b"3"}


def test_a_dead_ray_address_is_named(write, tmp_path):
    with reserve_port() as unheard:
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        done = rwpeer("sweep", write(METHODS), "--out", tmp_path / "o", "--ray", address, status=2)
    assert f"Cannot join a Ray cluster at {address}" in done.stderr and "refused" in done.stderr


@pytest.fixture(scope="module")
def cluster():
    """A Ray head on loopback, with two cores and two make-believe GPUs."""
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file, Ray asks the clouds' metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # or it reports that reporting is off
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback alone, on Linux too
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # its handlers crash Ray's client server
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        with reserve_port() as one, reserve_port() as other:
            port, client_port = one.getsockname()[1], other.getsockname()[1]
        flags = f"--port {port} --ray-client-server-port {client_port} --include-dashboard false"
        flags += " --num-cpus 2 --num-gpus 2 --object-store-memory 100000000"
        head = psutil.Popen(
            [Path(sys.executable).with_name("ray"), "start", "--head", "--block", *flags.split()],
            env=os.environ | {"HOME": home, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            assert any("runtime started" in line for line in head.stdout)
            yield head, f"127.0.0.1:{port}", f"ray://127.0.0.1:{client_port}"
        finally:
            for process in (*head.children(recursive=True), head):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.communicate()


@pytest.mark.xdist_group("ray")
def test_ray_gives_the_same_figures_and_each_cell_a_gpu(write, tmp_path, task, cluster):
    note = "\nwith (HERE / 'gpus').open('a') as f: print(os.getenv('CUDA_VISIBLE_DEVICES'), file=f)"
    task.write_text(task.read_text() + note)
    file = write(METHODS.replace("seeds = 2", "seeds = 1"))
    rwpeer("sweep", file, "--out", tmp_path / "ray", "--ray", cluster[1])
    assert sorted(task.with_name("gpus").read_text().split()) == ["0", "1"]
    rwpeer("sweep", file, "--out", tmp_path / "here")
    assert figures_of(tmp_path / "ray") == figures_of(tmp_path / "here")
    names = ({path.name for path in contents(tmp_path / place)} for place in ("ray", "here"))
    assert next(names) == next(names)


@pytest.mark.xdist_group("ray")
def test_a_cell_goes_on_when_its_ray_worker_dies(write, tmp_path, task, cluster):
    head, _, client_address = cluster

    def interrupt(sweep, release):
        family = filter(is_alive, head.children(recursive=True))
        (worker,) = (each for each in family if each.cmdline()[0].startswith("ray::_on_node"))
        worker.kill()
        release()

    flags = ("--ray", client_address, "--gpus-per-cell", "0")
    assert "1/1 done" in assert_resumes_within_a_run(write, tmp_path, task, interrupt, *flags)
