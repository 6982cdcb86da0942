"""What a user sees of the commands that train nothing, and of their mistakes."""

import json
import socket
import stat
import subprocess
import sys

import pytest
from PIL import Image

from benchmarks.fleet import RWPEER
from orchestrator.launcher import reserve_port
from orchestrator.run_files import load_settings
from peer.folder import PeerFolder
from tests.helpers import contents, rwpeer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run typo.toml", "Unknown setting 'local_step'. Did you mean 'local_steps'?"),
        ("run broken.toml", "broken.toml is not valid TOML"),
        ("run nowhere.toml", "Cannot read nowhere.toml"),
        ("run --local-step 3", "--local-steps"),
        ("run --task cifar-10", "Did you mean 'cifar10'?"),
        ("run --task nowhere.py", "nowhere.py does not exist"),
        ("run --algorithm localised-sam", "Did you mean 'localized-sam'?"),
        ("run --updates 0", "updates = '0': input should be greater than or equal to 1"),
        ("run --learning-rate nan", "finite"),
        ("run --partition dirichlet", "followed by a number"),
        ("run --topology rign", "Did you mean 'ring'?"),
        ("run --topology expander --peers 5", "An expander of 5 peers cannot exist"),
        ("run --out .", "holds other files"),
        ("run --task cifar10 --data .", "CIFAR-10 is missing"),
        ("simulate --task fashion-mnist --data nowhere", "nowhere does not exist"),
        ("simulate --device tpu", "'tpu' is not on this host"),
        ("topology --topology complete --peers 4000", "past the limit"),
        ("topology --topology exponential --shares 1,1,1,2", "need two-way edges"),
        ("topology --plot graph.doc", "use one of .png"),
        ("init .", "not an empty folder"),
        ("init net --offline-share 0.2", "not on real hosts"),
        ("serve .", "not a peer's folder"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(tmp_path, arguments, cause):
    (tmp_path / "typo.toml").write_text("local_step = 3")
    (tmp_path / "broken.toml").write_text("task = digits")
    before = contents(tmp_path)
    done = rwpeer(*arguments.split(), status=2, cwd=tmp_path)
    assert cause in done.stderr
    assert not done.stdout
    assert contents(tmp_path) == before


def test_flags_override_the_file_and_paths_start_where_they_are_written(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    file = tmp_path / "sub" / "run.toml"
    file.write_text(
        '\ufeffLocal-Steps = 7\nrho = 0.1\ntask = "t.py"\ntopology = "Ring"\ndata = "a"'
    )
    monkeypatch.chdir(tmp_path)
    settings = load_settings(file, {"rho": "0.2", "data": "b"})
    assert (settings.local_steps, settings.rho, settings.topology) == (7, 0.2, "ring")
    assert (settings.task, settings.data) == (str(tmp_path / "sub/t.py"), str(tmp_path / "b"))


def test_topology_prints_and_draws(tmp_path):
    done = rwpeer("topology", "--peers", 3, "--json", "--plot", tmp_path / "g.png")
    answer = json.loads(done.stdout)
    assert answer["matrix"] == [[0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    assert answer["lambda"] == 0.5
    assert Image.open(tmp_path / "g.png").size == (1320, 624)
    assert "λ = 1 (periodic" in rwpeer("topology").stdout


def test_init_gives_each_peer_its_own_private_key(tmp_path):
    rwpeer("init", tmp_path / "net", "--peers", 3, "--base-port", 9000)
    keys = list(tmp_path.glob("net/*/key.pem"))
    assert {key.parent.name for key in keys} == {"operator", "peer-0", "peer-1", "peer-2"}
    assert len({key.read_bytes() for key in keys}) == 4
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
    assert PeerFolder.open(tmp_path / "net/peer-2").config.listen == "127.0.0.1:9002"


def test_init_for_hosts_carries_the_task_and_leaves_the_data_to_each(tmp_path, task):
    (tmp_path / "hosts").write_text("pump pump.example:7000\ngate 192.0.2.7:7001\n")
    rwpeer("init", "net", "--hosts", "hosts", "--task", task, "--data", "readings", cwd=tmp_path)
    config = PeerFolder.open(tmp_path / "net/gate").config
    assert (config.settings.partition, config.settings.data) == ("none", "readings")
    assert config.listen == "[::]:7001"
    assert (tmp_path / "net/gate" / config.settings.task).read_bytes() == task.read_bytes()


def test_a_peer_that_cannot_serve_or_answer_says_why(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        rwpeer("init", tmp_path / "net", "--peers", 1, "--base-port", taken.getsockname()[1])
        peer = tmp_path / "net/peer-0"
        assert "Address already in use" in rwpeer("serve", peer, status=2).stderr
    assert "does not answer" in rwpeer("status", peer, status=1).stderr
    assert "holds no model" in rwpeer("export", peer, "--out", tmp_path / "m", status=2).stderr
    (peer / "key.pem").write_text("rot")
    for command in ("serve", "status"):
        assert "keys in" in rwpeer(command, peer, status=2).stderr


def test_only_training_imports_torch(tmp_path):
    port = reserve_port()  # which refuses connections
    (tmp_path / "h").write_text(f"a 127.0.0.1:{port.getsockname()[1]}")
    for command in (
        "--help",
        "topology",
        "init net --task table --data t --label y --hosts h",
        "status net/a",
    ):
        arguments = [sys.executable, "-X", "importtime", RWPEER, *command.split()]
        imports = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stderr
        assert "orchestrator.cli.main" in imports and "torch" not in imports
    assert "a does not answer" in imports
