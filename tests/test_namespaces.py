"""Peers on hosts of their own, each started from nothing but its folder."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.fleet import RWPEER
from benchmarks.namespaces import bridged_hosts
from tests.helpers import rwpeer, wait_for


@pytest.fixture
def hosts():
    with ExitStack() as cleanup:
        try:
            subprocess.run(["nft", "--version"], check=True, capture_output=True)
            hosts = cleanup.enter_context(bridged_hosts(3))
        except OSError, subprocess.CalledProcessError:
            pytest.skip("needs iproute2, nftables, and the right to make network namespaces")
        yield hosts


def test_three_hosts_finish_a_run_through_a_one_way_partition(tmp_path, task, hosts, request):
    names = ["pump", "gate_2", "10.0.0.7"]
    lines = [f"{name} {host.ip}:7600" for name, host in zip(names, hosts, strict=True)]
    (tmp_path / "hosts").write_text("\n".join(lines))
    flags = ["--task", task, "--updates", 800, "--failure-timeout-s", 1, "--threads", 1]
    rwpeer("init", tmp_path / "net", "--hosts", tmp_path / "hosts", *flags)
    folders = [(tmp_path / "net" / name).rename(tmp_path / f"host-of-{name}") for name in names]
    shutil.rmtree(tmp_path / "net")
    shutil.rmtree(task.parent)

    def status(peer):
        done = subprocess.run(
            hosts[peer].command(RWPEER, "status", folders[peer], "--json"), capture_output=True
        )
        return json.loads(done.stdout or "{}")

    def nft(peer, rules):
        subprocess.run(hosts[peer].command("nft", rules), check=True)

    (folders[1] / "hold").touch()
    for host, folder in zip(hosts, folders, strict=True):
        (folder / "slow").touch()
        daemon = subprocess.Popen(host.command(RWPEER, "serve", "."), cwd=folder)
        request.addfinalizer(daemon.kill)
    wait_for((folders[1] / "held").exists)
    nft(1, "table ip cut { chain in { type filter hook input priority 0; iifname eth0 drop; }; }")
    (folders[1] / "hold").unlink()
    wait_for(lambda: status(1).get("state") == "paused")
    stranded_at = status(1)["updates"]
    wait_for(lambda: status(0)["updates"] > stranded_at + 20)
    nft(1, "flush ruleset")
    for folder in folders:
        (folder / "slow").unlink()
    digests = {wait_for(lambda peer=peer: status(peer)["model_sha256"]) for peer in range(3)}
    assert len(digests) == 1
    assert status(1)["takeovers"] == 1
