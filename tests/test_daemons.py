"""Real `rwpeer serve` processes: killed, frozen, restarted, and given bad disks and tasks."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest
import safetensors.torch

from tests import tiny_task
from tests.helpers import assert_each_visit_was_made_once, edit_config, running, rwpeer


async def test_status_and_export_during_and_after_a_run(make_fleet, tmp_path):
    fleet = await running(make_fleet, 3)
    folder = fleet.folders[1].path
    status = json.loads(rwpeer("status", folder, "--json").stdout)
    assert (status["state"], status["holder"], status["training"]) == ("running", "peer-1", True)
    assert "already using" in rwpeer("serve", folder, status=2).stderr
    exported = rwpeer("export", folder, "--out", tmp_path / "model")
    assert f"after {status['updates']} of 600 updates" in exported.stdout
    tiny_task.model().load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
    fleet.switch("hold", on=False)
    assert "finished, at 600 of 600" in rwpeer("status", folder, "--watch").stdout
    final = await fleet.finished()
    assert (final["hops"], final["takeovers"], final["reroutes"]) == (119, 0, 0)
    assert_each_visit_was_made_once(fleet)


async def test_the_holder_dies_and_returns_with_an_empty_folder_after_the_end(make_fleet):
    fleet = await running(make_fleet, 4)
    fleet.kill(1)
    final = await fleet.finished()
    assert (final["takeovers"], final["down"]) == (1, ["peer-1"])
    shutil.rmtree(fleet.folders[1].path / "state")
    fleet.start(1)
    assert (await fleet.finished())["model_sha256"] == final["model_sha256"]
    assert_each_visit_was_made_once(fleet)


async def test_a_frozen_holder_wakes_and_yields(make_fleet):
    fleet = await running(make_fleet, 3, updates=1000)
    frozen_at = (await fleet.status(1))["updates"]
    fleet.freeze(1)
    fleet.switch("hold", on=False)
    fleet.switch("slow")
    await fleet.until(0, lambda status: status["updates"] > frozen_at + 20)
    await fleet.hold_at(0)
    reached = (await fleet.status(0))["updates"]
    fleet.thaw(1)
    await fleet.until(1, lambda status: status["updates"] == reached and not status["training"])
    fleet.switch("slow", on=False)
    fleet.switch("hold", on=False)
    await fleet.finished()
    later = [visit.updates for visit in fleet.visits() if visit.updates > reached]
    assert later == list(range(reached + 5, 1001, 5))


async def test_the_first_peer_never_starts_and_two_gaps_cut_the_ring(make_fleet):
    fleet = make_fleet(5, start_timeout_s=0)
    fleet.start(1, 3, 4)
    final = await fleet.finished()
    assert final["unseen"] == ["peer-0", "peer-2"]
    assert (
        "has not seen the data of peer-0, peer-2" in rwpeer("status", fleet.folders[1].path).stdout
    )


async def test_all_lose_power_and_one_file_is_damaged(make_fleet):
    fleet = await running(make_fleet, 3)
    fleet.kill(0, 1, 2)
    fleet.switch("hold", on=False)
    file = fleet.folders[1].path / "state" / "arrival"
    file.write_bytes(rotten := file.read_bytes()[:-40] + bytes(40))
    fleet.start()
    final = await fleet.finished()
    assert final["troubles"] == {"peer-1": "state/arrival was damaged, and is set aside"}
    assert file.with_suffix(".damaged").read_bytes() == rotten
    assert_each_visit_was_made_once(fleet)


async def test_sigterm_hands_the_model_on_even_from_a_stuck_visit(make_fleet):
    fleet = await running(make_fleet, 3, failure_timeout_s=10)
    fleet.processes[1].send_signal(signal.SIGTERM)
    assert fleet.processes.pop(1).wait(10) == 0
    assert (await fleet.finished())["takeovers"] == 0
    assert_each_visit_was_made_once(fleet)


async def test_peers_whose_visits_fail_relay_the_model_and_are_named(make_fleet):
    fleet = make_fleet(4)
    for peer, fault in enumerate(["raise", "nan", "empty"]):
        fleet.switch(fault, peer)
    fleet.start()
    final = await fleet.finished()
    assert final["visits"] == {"peer-0": 0, "peer-1": 0, "peer-2": 0, "peer-3": 40}
    assert "the sensor file is garbled" in final["troubles"]["peer-0"]
    assert "NaN or infinite" in final["troubles"]["peer-1"]
    assert "no data" in final["troubles"]["peer-2"]


async def test_a_run_that_fails_everywhere_goes_on_once_a_peer_is_mended(make_fleet):
    fleet = make_fleet(2)
    fleet.switch("raise")
    fleet.start()
    failed = await fleet.until(0, lambda status: status["state"] == "failed")
    assert "the sensor file is garbled" in failed["reason"]
    fleet.switch("raise", on=False)
    fleet.kill(1)
    fleet.start(1)
    assert (await fleet.finished())["updates"] == 200


async def test_a_full_disk_is_named_and_walked_around(make_fleet):
    fleet = make_fleet(3)
    state = fleet.folders[1].path / "state"
    state.mkdir()
    (state / ".arrival.tmp").symlink_to("/dev/full")
    fleet.start()
    status = await fleet.until(0, lambda status: status["troubles"])
    assert status["troubles"] == {"peer-1": "it cannot store the model: No space left on device"}
    assert (await fleet.finished())["updates"] == 200  # the failed write made room


async def test_peers_that_differ_are_refused_by_name(make_fleet):
    fleet = make_fleet(3, start_timeout_s=0)
    edit_config(fleet.folders[2], lambda config: config["settings"].update(local_steps=7))
    (fleet.folders[2].path / "ballast").write_text("8")
    fleet.start()
    assert (await fleet.finished([0, 1]))["unseen"] == ["peer-2"]
    trouble = (await fleet.until(2, lambda status: status["troubles"]))["troubles"]["peer-2"]
    assert "local_steps (5 there, 7 here)" in trouble
    assert "tensors (100 values in 9 tensors" in trouble


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
async def test_clocks_that_are_years_off_and_jump_change_nothing(make_fleet, tmp_path):
    fleet = make_fleet(2, failure_timeout_s=10)
    library = subprocess.check_output(
        ["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True
    )
    clocks = [tmp_path / "clock-0", tmp_path / "clock-1"]
    fleet.switch("hold", 1)
    for peer, offset in enumerate(["-50y", "+30y"]):
        clocks[peer].write_text(offset)
        faked = {"LD_PRELOAD": library.strip(), "FAKETIME_TIMESTAMP_FILE": str(clocks[peer])}
        faked |= {"FAKETIME_CACHE_DURATION": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        fleet.start(peer, environment=faked)
    await fleet.until(1, lambda status: status["training"])
    clocks[0].write_text("+30y")
    clocks[1].write_text("-50y")
    fleet.switch("slow")
    fleet.switch("hold", on=False)
    final = await fleet.finished()
    assert (final["hops"], final["takeovers"], final["reroutes"]) == (39, 0, 0)
    years = [int(line[:4]) for line in fleet.log(0).splitlines()]
    assert max(years) - min(years) >= 79


async def test_memory_files_and_folder_stay_flat(make_fleet):
    fleet = make_fleet(2, updates=10**6, local_steps=1, rho=0, failure_timeout_s=10)
    fleet.start()
    process, readings = psutil.Process(fleet.processes[0].pid), []
    for hops in (300, 900):
        await fleet.until(0, lambda status, hops=hops: status["hops"] >= hops, timeout_s=120)
        await fleet.hold_at(1)
        files = sorted(path.name[:9] for path in (fleet.folders[0].path / "state").iterdir())
        readings.append((process.memory_info().rss, process.num_fds(), files))
        fleet.switch("hold", on=False)
    (rss_before, fds_before, _), (rss, fds, files) = readings
    assert rss - rss_before < 4 * 2**20
    assert fds <= fds_before + 1  # a status call may still be closing
    assert files in (["arrival", *["reference"] * count, "visit"] for count in (1, 2))
