"""Real daemons whose tables differ: the survey, the schema, `check` and the metrics."""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from benchmarks.fleet import RWPEER
from peer.transport.survey import Surveyor
from tests.forked import Forked
from tests.helpers import edit_config, rwpeer

ROOT = Path(__file__).parents[1]
TABLE = {"task": "table", "data": "rows.csv", "label": "y", "partition": "none"}


def die_when_surveyed():
    Surveyor.gather = lambda *_: os._exit(9)


def write_rows(folder, count, ys, header="x,kind,y"):
    cells = [
        {"x": (y := ys[i % len(ys)]) * 1000 + i % 7, "kind": "ab"[i % 2], "y": y / 2}
        for i in range(count)
    ]
    lines = (",".join(str(row.get(name, 0)) for name in header.split(",")) for row in cells)
    (folder.path / "rows.csv").write_text("\n".join([header, *lines]))


async def test_a_regression_with_an_empty_first_host_a_late_one_and_one_that_does_not_fit(
    make_fleet, tmp_path
):
    fleet = make_fleet(5, **TABLE, start_timeout_s=6, updates=300)
    empty, big, small, late, misfit = fleet.folders
    write_rows(empty, 0, [])
    write_rows(big, 3000, [1, 2, 3])
    write_rows(small, 300, [3, 4, 5], "y,x,kind")
    write_rows(late, 100, [2, 4])
    write_rows(misfit, 100, [1], "z,kind,y")
    fleet.start(0, 1, 2, 4)
    await fleet.finished()
    fleet.start(3)
    final = await fleet.until(3, lambda status: len(status["metrics"]["peers"]) == 5)
    assert final["model_sha256"] == (await fleet.finished())["model_sha256"]
    assert final["schema"]["left_out"] == {"z": "only 1 of 3 hosts have it"}
    assert "lacks the column 'x'" in final["troubles"]["peer-4"]
    assert final["unseen"] == ["peer-0", "peer-3", "peer-4"]
    peers, overall = final["metrics"]["peers"], final["metrics"]["overall"]
    assert [bool(peer["samples"]) for peer in peers.values()] == [False, True, True, True, False]
    total = sum(peer.get("mae", 0) * peer["samples"] for peer in peers.values())
    assert overall["mae"] == pytest.approx(total / overall["samples"])
    assert max(peer.get("mae", 0) for peer in peers.values()) < 0.15
    assert (
        "FAILED update: its table lacks the column 'x'"
        in rwpeer("check", misfit.path, status=2).stdout
    )

    fleet.kill(3)
    rwpeer("export", late.path, "--out", tmp_path / "model")
    (tmp_path / "new.csv").write_text("Readings\n\nKIND;extra;X\na;?;1003\n\nnew kind;!;3002,5\n")
    printed = rwpeer("predict", tmp_path / "model", tmp_path / "new.csv").stdout.splitlines()
    assert [[float(cell) for cell in row] for row in csv.reader(printed[1:])] == [
        [4, pytest.approx(0.5, abs=0.1)],
        [6, pytest.approx(1.5, abs=0.3)],
    ]


async def test_a_host_that_dies_during_the_survey_is_left_out_of_it(make_fleet):
    fleet = make_fleet(3, **TABLE, updates=20)
    for folder in fleet.folders:
        write_rows(folder, 30, [1, 3])
    fleet.launch = lambda folder, log, environment: Forked(
        ["serve", folder], log, log, before=die_when_surveyed if folder.name == "peer-2" else None
    )
    fleet.start()
    assert (await fleet.finished([0, 1]))["unseen"] == ["peer-2"]
    assert fleet.processes[2].poll() == 9


async def test_check_names_what_a_run_would_stumble_over(make_fleet):
    fleet = make_fleet(3)
    edit_config(fleet.folders[1], lambda config: config["settings"].update(seed=5))
    fleet.start(1)
    await fleet.until(1, bool)
    fleet.switch("raise", 0)
    with socket.socket() as squatter:
        squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        squatter.bind(("127.0.0.1", int(fleet.addresses[0].rpartition(":")[2])))
        squatter.listen()
        report = rwpeer("check", fleet.folders[0].path, status=2).stdout
    for expected in (
        "ok     keys",
        "FAILED port: Cannot listen",
        "ok     data: 80 samples to train on and 100 to test on",
        "FAILED peer-1: peer-1 differs in seed (5 there, 0 here)",
        "ok     peer-2: its host answers",
        "FAILED update: ValueError: the sensor file is garbled",
        "in misbehave\n    raise ValueError",
    ):
        assert expected in report


def test_the_tutorial_works_to_the_letter_outside_the_checkout(tmp_path):
    """Its first block installs rwpeer and copies the examples."""
    _, *blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = f"PATH={Path(RWPEER).parent}:$PATH\n{''.join(blocks)}"
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with psutil.Popen(["bash", "-euc", script], **options) as shell:
        try:
            printed = shell.communicate(timeout=180)[0]
        finally:
            subprocess.run(["kill", "-KILL", "--", f"-{shell.pid}"], capture_output=True)
    assert shell.returncode == 0
    status = json.loads((tmp_path / "status.json").read_text())
    assert status["schema"]["classes"] == ["blocked", "dry", "normal", "worn bearing"]
    assert status["metrics"]["overall"]["accuracy"] > 0.88
    assert len(status["metrics"]["peers"]) == 3
    assert "row,state,probability\n2,worn bearing," in printed
