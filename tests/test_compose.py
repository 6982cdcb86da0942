"""The Compose files, as the real docker-compose reads them, and their set-up service."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from orchestrator.cli.main import app
from orchestrator.compose import containers, set_up, source
from peer.errors import UserError
from peer.folder import KEY_FILE, PeerFolder
from tests.helpers import contents

ROOT = Path(__file__).parents[1]
TOPOLOGIES = ("ring", "expander", "exponential")
needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="no docker-compose")


def rwpeer(*arguments, **environment):
    done = CliRunner().invoke(app, [*map(str, arguments)], env=environment, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def services_of(*files, **environment):
    command = ["docker-compose", *(f"--file={file}" for file in files), "config", "--format=json"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def mounts_of(service):
    return {mount["target"]: mount["source"] for mount in service["volumes"]}


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_committed_files_are_current(tmp_path, topology):
    (tmp_path / "peer").mkdir()
    (tmp_path / "docker").mkdir()
    (tmp_path / source.DOCKERFILE).touch()
    flags = ["--task", "cifar10", "--topology", topology, "--peers", 20]
    rwpeer("compose", *flags, "--out", tmp_path / f"docker/{topology}20.yml", "--source", tmp_path)
    for name in (f"docker/{topology}20.yml", f"docker/{topology}20.gpu.yml"):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text(), "see docs/compose.md"


def test_the_builder_is_sent_just_what_the_dockerfile_copies():
    lines = (ROOT / source.DOCKERFILE).read_text().splitlines()
    copies = [line.split() for line in lines if line.startswith("COPY") and "--from" not in line]
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert "*" in patterns and sent == {name for words in copies for name in words[1:-1]}


@needs_compose
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_each_member_has_only_its_own_keys_and_a_gpu_only_by_the_override(topology):
    file = ROOT / f"docker/{topology}20.yml"
    plain = services_of(file, RWPEER_FLAGS="--label 'a b'")
    with_gpu = services_of(file, file.with_suffix(".gpu.yml"))
    assert plain["setup"]["command"] == ["set-up", "--label", "a b"]
    assert [name for name in plain if "build" in plain[name]] == ["setup"]
    assert plain["setup"]["build"]["context"] == str(ROOT)
    assert [port["host_ip"] for port in plain["operator"]["ports"]] == ["127.0.0.1"]
    for name in (f"peer-{number}" for number in range(20)):
        assert mounts_of(plain[name]) == {"/peer": name, "/cache": "cache"}
        assert mounts_of(plain["setup"])[f"/volumes/{name}"] == name
        assert not {"deploy", "ports", "user", "cap_add"} & plain[name].keys()
        (device,) = with_gpu[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["capabilities"] == ["gpu"]
    assert {service["image"] for service in with_gpu.values()} == {"rwpeer:cuda"}


@needs_compose
def test_odd_names_and_paths_reach_the_containers_as_typed(tmp_path):
    folder = tmp_path / "it's: ${HOME} #1"
    folder.mkdir()
    (folder / '$é:".csv').touch()
    (folder / "edges").write_text("a Setup\nSetup 10.0.0.7\n10.0.0.7 No")
    given = {"task": "table", "label": "$5 'or' \\ \"so\"", "ignore": ["a,b"], "topology": "edges"}
    (folder / "run.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in given.items()))
    out = tmp_path / "out" / "My Net.v2.yaml"
    rwpeer("compose", folder / "run.toml", "--data", folder / '$é:".csv', "--out", out)
    moved = shutil.copytree(tmp_path, tmp_path / "moved")
    services = services_of(moved / "out" / out.name, moved / "out/My Net.v2.gpu.yaml")
    assert services.keys() == {"setup", "operator", "peer-a", "peer-setup", "peer-10-0-0-7", "no"}
    settings = json.loads(services["setup"]["environment"]["RWPEER_SETTINGS"])
    assert settings == given | {"topology": "/input/topology/edges", "data": '/input/data/$é:".csv'}
    assert mounts_of(services["setup"])[settings["topology"]] == str(moved / folder.name / "edges")
    data = services["no"]["volumes"][-1]
    assert data["source"] == str(moved / folder.name / '$é:".csv') and data["read_only"]
    assert data["target"] == settings["data"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--offline-share 0.3", "'offline_share' stages faults"),
        ("--data nowhere", "nowhere does not exist"),
        ("--task nowhere.py", "nowhere.py does not exist"),
        ("--topology edges", "'a-b' and 'a.b' would both be"),
        ("--source .", "Give --source a clone"),
        ("--out edges", "takes a .yml file"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    Path("edges").write_text("a.b a-b")
    with pytest.raises(UserError, match=cause):
        rwpeer("compose", "--out", "net.yml", *flags.split())
    assert contents(tmp_path) == {tmp_path / "edges": b"a.b a-b"}


def test_a_plain_install_finds_the_folder_it_came_from(tmp_path, monkeypatch):
    clone, notes = tmp_path / "my clone", tmp_path / "site" / "rwpeer-1.dist-info"
    for folder in (clone / "peer", clone / "docker", notes):
        folder.mkdir(parents=True)
    (clone / source.DOCKERFILE).touch()
    (notes / "direct_url.json").write_text(json.dumps({"url": clone.as_uri(), "dir_info": {}}))
    monkeypatch.syspath_prepend(notes.parent)
    monkeypatch.setattr(source, "__file__", str(notes.parent / "orchestrator/compose/source.py"))
    assert source.find_source(None) == clone


def test_writing_a_file_does_not_import_torch(tmp_path):
    code = "from orchestrator.cli.main import main; main()"
    command = [sys.executable, "-Ximporttime", "-c", code, "compose", "--out", tmp_path / "a.yml"]
    imports = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    assert "orchestrator.compose.files" in imports and "torch" not in imports


@pytest.fixture
def volumes(tmp_path):
    return tmp_path / "volumes"


@pytest.fixture
def up(tmp_path, volumes, task, monkeypatch):
    """Runs the set-up service of a file for three peers, with its paths moved to `tmp_path`."""
    monkeypatch.setattr(containers, "VOLUMES_DIR", volumes)
    monkeypatch.setattr(containers, "INPUT_DIR", tmp_path)
    monkeypatch.setattr(set_up, "hand_over", lambda folders: None)
    rwpeer("compose", "--task", task, "--peers", 3, "--updates", 9, "--out", tmp_path / "net.yml")
    service = yaml.safe_load((tmp_path / "net.yml").read_text())["services"]["setup"]
    for mount in service["volumes"]:
        if str(volumes) in mount:
            Path(mount.partition(":")[2]).mkdir(parents=True)
    return partial(rwpeer, "set-up", **service["environment"])


def test_set_up_gives_each_peer_its_folder_once(up, volumes, task):
    up("--updates", 70)
    for name in ("peer-0", "peer-1", "peer-2"):
        folder = PeerFolder.open(volumes / name)
        key = (folder.path / KEY_FILE).read_bytes()
        holders = [path for path, text in contents(volumes).items() if key in text]
        assert [path.parent.name for path in holders] == [name] == [folder.config.name]
        assert folder.config.listen == "[::]:7600"
    settings = folder.config.settings
    assert (settings.updates, settings.partition) == (70, "uniform")
    assert settings.data == str(task.parent)
    before = contents(volumes)
    assert "Already" in up("--updates", 70, "--seed", 0) and contents(volumes) == before


def test_set_up_never_overwrites_a_network(up, volumes, task):
    up()
    before = contents(volumes)
    with pytest.raises(UserError, match=r"updates = 9, not 70\..*rwpeer start.*down -v"):
        up("--updates", 70)
    with pytest.raises(UserError, match=r"has 4 peers and the Compose file 3.*peer-3"):
        up("--peers", 4)
    task.write_text((original := task.read_text()) + "\n")
    with pytest.raises(UserError, match=r"another tiny\.py"):
        up()
    task.write_text(original)
    for lost in ("peer-1", "operator"):
        kept = (volumes / lost).rename(volumes.with_name("kept"))
        (volumes / lost).mkdir()
        with pytest.raises(UserError, match=f"{lost} has lost its files"):
            up()
        kept.replace(volumes / lost)
    assert contents(volumes) == before


def test_an_interrupted_set_up_is_redone(up, volumes, monkeypatch):
    def copy_then_fail(folder, volume, **options):
        (volume / "stale").mkdir()
        raise OSError("full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(shutil, "copytree", copy_then_fail)
        up()
    up("--updates", 70)
    assert PeerFolder.open(volumes / "peer-0").config.settings.updates == 70
    assert not list(volumes.rglob("stale")) and "Already" in up("--updates", 70)


def test_set_up_reports_bad_data_before_it_fills_a_volume(up, volumes, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "1,a\n2,b\n" * 20)
    flags = ["--task", "table", "--data", tmp_path / "t.csv", "--label"]
    with pytest.raises(UserError, match="nope"):
        up(*flags, "nope")
    assert not contents(volumes)
    assert "ready" in up(*flags, "y")


@pytest.mark.skipif(os.getuid() != 0, reason="needs root")
def test_set_up_gives_up_root(tmp_path):
    code = (
        "import os, sys; from orchestrator.compose.set_up import hand_over; "
        "hand_over(sys.argv[1:]); print(*os.getresuid(), *os.getresgid(), *os.getgroups())"
    )
    ids = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path], cwd=ROOT, extra_groups=[0]
    )
    assert ids.split() == [b"1000"] * 6 and tmp_path.stat().st_uid == 1000
