"""What faults cost in accuracy, on fashion-mnist with 20 peers."""

import asyncio
import json
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

from benchmarks.fleet import RWPEER, Fleet

PEERS = 20
_SETTINGS: dict[str, Any] = {"task": "fashion-mnist", "threads": 1}
_MOST_DOWN = 7
_MEAN_GAP_S = 2.0
_OUTAGE_S = (1, 25)  # on both sides of the failure timeout

app = typer.Typer()


def simulate(settings: dict[str, Any]) -> dict[str, Any]:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([RWPEER, "simulate", *flags, "--out", out], check=True, capture_output=True)
        result: dict[str, Any] = json.loads(Path(out, "result.json").read_text())
    return result


def over_seeds(label: str, seeds: int, **settings: Any) -> None:
    common = _SETTINGS | {"peers": PEERS, "evaluations": 1}
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(simulate, [common | settings | {"seed": s} for s in range(seeds)]))
    accuracies = [100 * result["test_accuracy"] for result in results]
    counts = ", ".join(
        f"{key} {statistics.mean(result[key] for result in results):.0f}"
        for key in ("reroutes", "takeovers", "lost_updates")
    )
    each = " ".join(f"{accuracy:.2f}" for accuracy in accuracies)
    print(f"{label}: mean {statistics.mean(accuracies):.2f}% ({each}); {counts}", flush=True)


@app.command()
def churn(updates: int = 4000) -> None:
    """Simulated, with 30% of the peers offline in changing sets."""
    for topology in ("ring", "expander"):
        for share in (0, 0.3):
            label = f"{topology}, {share:.0%} offline"
            over_seeds(label, 3, topology=topology, updates=updates, offline_share=share)


@app.command()
def storm(faults: int = 200, updates: int = 12_000, seed: int = 0, calm_seeds: int = 4) -> None:
    """Real daemons under random kills, freezes and restarts, beside runs without faults."""
    with tempfile.TemporaryDirectory() as root:
        settings = _SETTINGS | {"updates": updates, "seed": seed}
        with Fleet(Path(root, "net"), PEERS, **settings) as fleet:
            asyncio.run(_storm(fleet, faults, random.Random(seed)))
            finals = {copy.weights for f in fleet.folders if (copy := f.store.load().copy)}
    print(f"distinct models on the {PEERS} disks: {len(finals)}", flush=True)
    if calm_seeds:
        over_seeds("without faults", calm_seeds, updates=updates)


async def _storm(fleet: Fleet, faults: int, chance: random.Random) -> None:
    fleet.start()
    await fleet.until(0, lambda status: status["state"] == "running", timeout_s=300)
    started_s, struck, down = time.monotonic(), Counter[str](), set[int]()

    async def strike(peer: int, fault: str) -> None:
        if fault == "freeze":
            fleet.freeze(peer)
        elif fault == "kill":
            fleet.kill(peer)
        else:
            fleet.processes[peer].send_signal(signal.SIGTERM)
            await asyncio.to_thread(fleet.processes.pop(peer).wait, 10)
        await asyncio.sleep(0 if fault == "restart" else chance.uniform(*_OUTAGE_S))
        (fleet.thaw if fault == "freeze" else fleet.start)(peer)
        await fleet.until(peer, bool, timeout_s=120)
        down.remove(peer)

    async with asyncio.TaskGroup() as strikes:
        while struck.total() < faults:
            await asyncio.sleep(chance.expovariate(1 / _MEAN_GAP_S))
            if len(down) < _MOST_DOWN:
                # One fault in four is aimed at the peer that trained last.
                aimed = (
                    chance.random() < 0.25 and {visit.peer for visit in fleet.visits()[-1:]} - down
                )
                peer = chance.choice(sorted(aimed or set(fleet.everyone) - down))
                fault = chance.choice(["kill", "freeze", "restart"])
                down.add(peer)
                struck[fault] += 1
                strikes.create_task(strike(peer, fault))
        last = fleet.visits()[-1].updates
        print(
            f"{dict(struck)} in {time.monotonic() - started_s:.0f} s, by update {last}", flush=True
        )
    final = await fleet.finished(fleet.everyone, timeout_s=1800)
    final = await fleet.until(0, lambda status: len(status["metrics"]["peers"]) == PEERS, 300)
    crashes = sum("Traceback" in fleet.log(peer) for peer in fleet.everyone)
    print(
        f"all finished after {time.monotonic() - started_s:.0f} s: {final['takeovers']} takeovers, "
        f"{final['reroutes']} reroutes, {len(fleet.visits()) - sum(final['visits'].values())} "
        f"completed visits lost, {crashes} logs with a traceback, unseen {final['unseen']}; "
        f"accuracy {final['metrics']['overall']['accuracy']:.2%}"
    )


if __name__ == "__main__":
    app()
