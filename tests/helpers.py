import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path

import tomli_w

from benchmarks.fleet import Fleet
from peer.text_files import read_toml
from tests.forked import Forked

TINY_TASK = Path(__file__).with_name("tiny_task.py")
FAST_FAULTS = {
    "task": str(TINY_TASK),
    "failure_timeout_s": 1,
    "threads": 1,
    "updates": 200,
    "local_steps": 5,
}


class ForkedFleet(Fleet):
    def launch(self, folder, log, environment):
        if environment:  # it has to be there as the process loads
            return super().launch(folder, log, environment)
        return Forked(["serve", folder], log, log)


def rwpeer(*arguments, status=0, **options):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        returncode = Forked(arguments, stdout.name, stderr.name, **options).wait(120)
        done = subprocess.CompletedProcess(arguments, returncode, stdout.read(), stderr.read())
    assert done.returncode == status, done.stderr
    assert "orchestrator/cli" not in done.stderr  # only the user's code is traced back
    return done


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def records_of(folder, kind):
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.02)
    return value


async def eventually(condition, timeout_s=60):
    return await asyncio.to_thread(wait_for, condition, timeout_s)


def edit_config(folder, change):
    file = folder.path / "peer.toml"
    config = read_toml(file)
    change(config)
    file.write_text(tomli_w.dumps(config))


async def running(make_fleet, peers, **settings):
    """A fleet whose walk has made some visits, and is stuck in one at peer-1."""
    fleet = make_fleet(peers, **{"updates": 600} | settings)
    fleet.switch("slow")
    fleet.start()
    await eventually(lambda: len(fleet.visits()) >= 3)
    await fleet.hold_at(1)
    fleet.switch("slow", on=False)
    return fleet


def assert_each_visit_was_made_once(fleet, total=600):
    assert sorted(visit.updates for visit in fleet.visits()) == list(range(5, total + 1, 5))
