"""The operator's commands, on real daemons that nobody restarts by hand."""

import asyncio
import json
import shutil

import grpc
import pytest
import safetensors.torch
import torch

from orchestrator.certificates import Authority
from orchestrator.cli.texts import changes
from orchestrator.operating import members, runs
from orchestrator.operating.console import Console
from peer.errors import RunError, UserError
from peer.folder import Folder, PeerFolder
from peer.settings import parse_settings
from peer.signing import sign
from peer.transport.courier import deliver_charter
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.remote import RefusedError, Remote
from tests import tiny_task
from tests.helpers import assert_each_visit_was_made_once, eventually, running, rwpeer

# On a loaded machine, a new link may take longer to come up than half of the usual second.
PATIENT = {"failure_timeout_s": 3}


async def operate(*arguments, **options):
    return await asyncio.to_thread(rwpeer, *arguments, **options)


async def add(fleet, name, *flags):
    await operate("add", fleet.root, name, fleet.spare_address(), *flags)
    fleet.folders.append(PeerFolder.open(fleet.root / name))
    return len(fleet.folders) - 1


async def assert_is_refused(fleet, keys, peer=0):
    member = PeerFolder.open(fleet.folders[peer].path).config.members[peer]
    with pytest.raises(RefusedError, match="not a member"):
        await Remote(keys, member).status()


async def test_members_and_keys_change_while_no_update_is_lost(make_fleet):
    fleet = await running(make_fleet, 4, **PATIENT)
    stolen = [folder.keys() for folder in fleet.folders]
    fleet.start(newcomer := await add(fleet, "peer-4"))
    await fleet.until(3, lambda status: len(status["up"]) == 5)
    assert "Renewed peer-0, peer-1" in (await operate("renew", fleet.root)).stdout
    await assert_is_refused(fleet, stolen[2])
    holders_keys = PeerFolder.open(fleet.folders[1].path).keys()

    removal = asyncio.create_task(operate("remove", fleet.root, "peer-1"))
    await eventually(lambda: not PeerFolder.open(fleet.folders[1].path).is_member)
    fleet.switch("slow")
    fleet.switch("hold", on=False)
    assert (await removal).stdout == "Removed peer-1.\n"
    fleet.switch("slow", on=False)
    await assert_is_refused(fleet, holders_keys)

    final = await fleet.finished([0, 2, 3, newcomer])
    assert (final["takeovers"], final["down"], final["unseen"]) == (0, [], [])
    assert_each_visit_was_made_once(fleet)
    await fleet.until(2, lambda status: not status["troubles"])
    await fleet.until(1, lambda status: status["state"] == "removed")
    assert [fleet.log(peer).count("listening on") for peer in (0, 2, 3)] == [1, 1, 1]
    assert PeerFolder.open(fleet.folders[0].path).config.neighbours_of("peer-0") == {
        "peer-2",
        "peer-4",
    }


async def test_a_host_that_was_away_catches_up_and_a_removed_one_cannot(make_fleet):
    fleet = await running(make_fleet, 4)
    old_keys = fleet.folders[1].keys()
    fleet.kill(3)
    await operate("remove", fleet.root, "peer-1", "--wait", 0)
    kept = (await operate("renew", fleet.root, status=1)).stderr
    assert "These keep their keys:\npeer-3 does not answer" in kept
    fleet.switch("hold", on=False)
    final = await fleet.finished([0, 2])
    cut_off = await fleet.until(1, lambda status: status["troubles"].get("peer-1"))
    assert (cut_off["state"], "not a member" in cut_off["troubles"]["peer-1"]) == ("paused", True)

    fleet.start(3)
    assert (await fleet.finished([0, 2, 3]))["model_sha256"] == final["model_sha256"]
    fleet.kill(1)
    shutil.rmtree(fleet.folders[1].path)
    fleet.start(back := await add(fleet, "peer-1"))
    assert (await fleet.finished([0, back]))["model_sha256"] == final["model_sha256"]
    await assert_is_refused(fleet, old_keys)


async def test_many_runs_on_one_network(make_fleet, tmp_path):
    fleet = await running(make_fleet, 2, updates=10**6, **PATIENT)
    refusal = await operate("start", fleet.root, status=2)
    assert "Run 1 is running. End it first" in refusal.stderr
    fleet.switch("hold", on=False)
    assert "the operator stopped the run" in (await operate("stop", fleet.root)).stdout
    stopped = await fleet.finished()
    assert_each_visit_was_made_once(fleet, stopped["updates"])
    await operate("export", fleet.root, "--out", first := tmp_path / "first.safetensors")

    safetensors.torch.save_file({"other": torch.zeros(50_000)}, tmp_path / "unfit.safetensors")
    failure = await operate(
        "start", fleet.root, "--weights", tmp_path / "unfit.safetensors", status=2
    )
    assert "do not fit the model: Missing key" in failure.stderr
    await fleet.until(1, lambda status: (status["run"], status["state"]) == (2, "failed"))

    for folder in [*fleet.folders, Console(fleet.root).folder]:
        (folder.path / "hangs.py").write_text("import time\ntime.sleep(999)")
    assert (
        "still loading"
        in (await operate("start", fleet.root, "--task", "hangs.py", "--wait", 0)).stderr
    )
    for peer in fleet.everyone:
        await fleet.until(
            peer,
            lambda s, p=peer: (
                (s["run"], s["state"]) == (3, "loading")
                and (fleet.folders[p].path / ".loading").exists()
            ),
        )

    gently = ["--task", "tiny_task.py", "--updates", 20, "--learning-rate", 1e-9, "--codec", "none"]
    started = await operate("start", fleet.root, "--weights", first, *gently, "--via", "peer-1")
    assert started.stdout.startswith("Started run 4, with task = tiny_task.py, updates = 20, ")
    await fleet.until(0, lambda status: (status["run"], status["state"]) == (4, "finished"))
    assert all(process.poll() is None for process in fleet.processes.values())
    await operate("export", fleet.root / "operator", "--out", tmp_path / "third")
    before, after = map(safetensors.torch.load_file, (first, tmp_path / "third"))
    torch.testing.assert_close(after["4.weight"], before["4.weight"], atol=1e-5, rtol=0)
    tiny_task.model().load_state_dict(after)

    for folder in (fleet.root, fleet.folders[1].path):
        await operate("export", folder, "--run", 1, "--out", tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == first.read_bytes()
    missing = await operate("export", fleet.folders[0].path, "--run", 2, "--out", first, status=2)
    assert "no model of run 2. Earlier runs, for --run: 1." in missing.stderr


@pytest.fixture
async def waiting(make_fleet):
    """Only peer-0 runs. After each test it still has the charter that `init` gave it."""
    fleet = make_fleet(3)
    fleet.start(0)
    await fleet.until(0, bool)
    yield fleet
    assert (await fleet.status(0))["edition"] == 0
    assert not (fleet.folders[0].path / "charter").exists()


async def test_mistakes_change_nothing(waiting, tmp_path, task):
    root, edited = waiting.root, tmp_path / "tiny_task.py"
    edited.write_text("# edited")
    (root / "operator" / "only_here.py").touch()
    torch.save({}, tmp_path / "pickled.pt")
    for arguments, cause in [
        (["stop", waiting.folders[0].path], "needs the operator's key"),
        (["start", root, "--task", task], "The hosts have no task tiny.py"),
        (["start", root, "--task", edited], "code is never sent"),
        (["start", root, "--task", "only_here.py"], "has no task file only_here.py"),
        (["start", root, "--data", "/etc"], "'data' is each host's own"),
        (["start", root, "--weights", tmp_path / "pickled.pt"], "not a safetensors file"),
        (["start", root, "--peers", 5], "has 3 members"),
        (["add", root, "Peer-1", "x:1"], "'peer-1' is taken"),
        (["add", root, "new", waiting.addresses[1]], "is the address of peer-1"),
        (["add", root, "new", "x:1", "--neighbours", "peer1"], "Did you mean 'peer-1'?"),
        (["add", root, "new", "x:1", "--out", root], "not an empty folder"),
        (
            ["dashboard", root, "--via", "peer0", "--listen", waiting.spare_address()],
            "mean 'peer-0'",
        ),
        (["start", root, "--algorithm", "fedavg"], "only `rwpeer simulate` runs it"),
        (["remove", root, "nobody"], "no member 'nobody'"),
    ]:
        assert cause in (await operate(*arguments, status=2)).stderr
    assert not (root / "new").exists()


async def test_only_the_operator_steers_and_not_even_it_names_a_file(waiting):
    console = Console(waiting.root)
    await console.connect()
    members_keys, target = waiting.folders[1].keys(), console.contact.member
    stop = console.charter.changed(edition=2**32, stopped=True)
    forged = Folder(waiting.root, stop, sign(stop, Authority.create("other").key))
    with pytest.raises(grpc.aio.AioRpcError, match="operator's signature"):
        await deliver_charter(forged, members_keys, target)
    outsiders_keys = console.authority.issue("outsider.peer.rwpeer")
    with pytest.raises(grpc.aio.AioRpcError, match="not a member"):
        await deliver_charter(console.signed(stopped=True), outsiders_keys, target)
    with pytest.raises(RefusedError, match="operator's key"):
        async with Remote(members_keys, target).calling() as stub:
            await stub.NewKey(pb.Empty())
    for settings, imposed, cause in [
        ({"task": "../peer-1/tiny_task.py"}, (), "no file of the peer's own folder"),
        ({"task": "images", "data": ".", "weights": "/x.pt"}, ("weights",), "names a file"),
    ]:
        with pytest.raises(UserError, match=cause):
            await console.amend(
                console.signed(run="x", settings=parse_settings(settings), imposed=imposed)
            )


def test_a_host_keeps_what_is_its_own_under_a_new_run(make_fleet):
    fleet = make_fleet(2, data="readings", device="cpu")
    own = fleet.folders[0].config

    def settings_under(**values):
        sent = parse_settings({"data": "/elsewhere", "device": "cuda"} | values)
        charter = Console(fleet.root).charter.changed(settings=sent, data_for="tiny_task.py")
        return PeerFolder(fleet.root, own.under(charter)).settings

    assert (settings_under(task="other.py").data, settings_under().device) == ("readings", "cpu")
    assert settings_under(task="cifar10").data is None


async def test_two_operators_at_once_lock_nobody_out_and_undo_nothing(make_fleet):
    fleet = make_fleet(2)
    fleet.start(0)
    await fleet.until(0, bool)
    shutil.copytree(fleet.root / "operator", laptop := fleet.root.with_name("laptop"))
    desk, rival = Console(fleet.root), Console(laptop)
    await desk.connect()
    await rival.connect()
    await members.renew(desk, ["peer-0"])
    with pytest.raises(RunError, match="Another operator"):
        await members.renew(rival, ["peer-0"])
    with pytest.raises(RunError, match="Another operator"):
        await rival.amend(rival.signed(edition=desk.charter.edition + 1))
    await rival.connect()
    for _ in range(2):
        await operate("renew", fleet.root, "peer-0")
    await operate("remove", laptop, "peer-1")


async def test_the_holder_of_a_paused_run_is_not_removed_with_its_updates(make_fleet):
    fleet = await running(make_fleet, 4)
    fleet.kill(2, 3)
    await fleet.until(0, lambda status: (status["state"], status["holder"]) == ("paused", "peer-1"))
    refusal = await operate("remove", fleet.root, "peer-1", status=2)
    assert "First remove or bring back peer-2, peer-3" in refusal.stderr
    await operate("remove", fleet.root, "peer-2")
    await fleet.until(0, lambda status: status["state"] == "running")


def test_the_next_run_keeps_what_was_chosen_and_follows_new_defaults(make_fleet, tmp_path):
    last = Console(make_fleet(3, task="digits", seed=7, local_steps=16).root).charter
    settings, _ = runs._next_run(last, {"algorithm": "rw-sgd", "task": "table", "label": "y"})
    assert (settings.seed, settings.updates, settings.local_steps) == (7, 200, 1)
    assert (settings.batch_size, settings.learning_rate) == (128, 0.05)
    for hub in ("peer-0", "peer-2"):
        (edges := tmp_path / "edges").write_text(f"{hub} peer-1\npeer-0 peer-2")
        settings, everyone = runs._next_run(last, {"topology": str(edges)})
        last = last.changed(settings=settings, members=everyone)
        assert last.neighbours_of("peer-1") == {hub}


async def test_a_run_that_waits_can_be_stopped(make_fleet):
    fleet = make_fleet(3)
    fleet.start(0, 1)
    await fleet.until(0, lambda status: len(status["up"]) == 2)
    shutil.copytree(fleet.root / "operator", laptop := fleet.root.with_name("laptop"))
    await operate("stop", fleet.root)
    status = json.loads((await operate("status", laptop, "--json")).stdout)
    assert (status["state"], status["updates"]) == ("finished", 0)
    await operate("remove", laptop, "peer-2")  # on top of an amendment that it has not made
    await fleet.until(1, lambda status: status["state"] == "finished" and not status["down"])
    assert PeerFolder.open(fleet.folders[1].path).config.stopped


def test_start_names_no_setting_that_the_new_task_lacks():
    before, after = (parse_settings({"task": task}) for task in ("cifar10", "digits"))
    assert changes(before, after) == ", with task = digits, updates = 600, batch_size = 32"
