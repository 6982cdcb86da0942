"""Operates a network over slow, lossy links, with default timeouts, and never touches a host twice.

It prints how long each command took, and fails if an update is lost or made twice.
"""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.fleet import RWPEER
from benchmarks.lossy_links import LossyLinks
from peer.protocol.status import Status

_DELAY_S, _LOSS = 0.1, 0.02
# The roof has IPv6 alone, and the shed is known by a port that is forwarded to another.
_HOSTS = "gate 10.77.0.1:7600\npump 10.77.0.2:7600\nroof [fd77::3]:7600\nshed 10.77.0.4:443 7600\n"
_FORWARD = "table inet t { chain c { type nat hook prerouting priority -100; %s; }; }"
_PATIENCE_S = 300


class _Operation:
    def __init__(self, root: Path, links: LossyLinks) -> None:
        self._root, self._links, self._desk = root, links, links.host(9)
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    async def rwpeer(self, command: str, quietly: bool = False) -> str:
        began_s, words = time.monotonic(), self._desk.command(RWPEER, *command.split())
        done = await asyncio.to_thread(subprocess.run, words, cwd=self._root, capture_output=True)
        if not quietly:
            print(f"{time.monotonic() - began_s:5.1f} s  rwpeer {command}", flush=True)
            if done.returncode:
                raise RuntimeError(done.stderr.decode())
        return done.stdout.decode()

    def serve(self, name: str, number: int) -> None:
        host = self._links.host(number)
        subprocess.run(
            host.command("nft", _FORWARD % "tcp dport 443 redirect to :7600"), check=True
        )
        folder = (self._root / "net" / name).rename(self._root / name)
        with folder.with_suffix(".log").open("w") as log:
            command = host.command(RWPEER, "serve", folder, "--log-format", "json")
            self.daemons[name] = daemon = subprocess.Popen(command, stderr=log)
        self._links.callback(daemon.kill)

    async def until(self, what: str, holds: Callable[[Status], object]) -> Status:
        began_s = time.monotonic()
        async with asyncio.timeout(_PATIENCE_S):
            while True:
                status: Status = json.loads(await self.rwpeer("status net --json", True) or "null")
                if status and holds(status):
                    print(f"{time.monotonic() - began_s:5.1f} s  until {what}", flush=True)
                    return status
                await asyncio.sleep(1)

    def visits(self, run: int) -> list[tuple[int, int, str]]:
        """Each one's updates before and after, and its peer, in the run's order."""
        texts = [(self._root / f"{name}.log").read_text() for name in self.daemons]
        lines = [json.loads(line) for text in texts for line in text.splitlines()]
        return sorted(
            (line["updates"] - line["steps"], line["updates"], line["peer"])
            for line in lines
            if (line.get("event"), line.get("run")) == ("visit", run)
        )

    def check(self, final: Status) -> None:
        visits = self.visits(final["run"])
        if [0, *(end for _, end, _ in visits)] != [*(at for at, _, _ in visits), final["updates"]]:
            raise RuntimeError(f"Updates were lost or made twice: {visits}")
        counters = {key: dict(final)[key] for key in ("updates", "visits", "reroutes", "takeovers")}
        print(
            f"Run {final['run']} made each update once: {counters}, {final['metrics']['overall']}"
        )


async def _operate(root: Path, links: LossyLinks) -> None:
    net = _Operation(root, links)
    (root / "hosts").write_text(_HOSTS)
    await net.rwpeer("init net --hosts hosts --partition uniform --updates 100")
    for number, line in enumerate(_HOSTS.splitlines(), start=1):
        net.serve(line.split()[0], number)
    await net.until("the first run has finished", lambda status: status["model_sha256"])
    await net.rwpeer("start net --task fashion-mnist --updates 20000")
    await net.until("it trains", lambda status: status["run"] == 2 and status["updates"] > 100)
    await net.rwpeer("add net well [fd77::5]:7600")
    net.serve("well", 5)
    await net.until("the new host has had a visit", lambda status: status["visits"].get("well"))
    await net.rwpeer("renew net")
    await net.rwpeer("remove net pump")
    at = (await net.until("four are up", lambda s: (len(s["up"]), s["down"]) == (4, [])))["updates"]
    await net.until("the walk has gone round", lambda status: status["updates"] > at + 100)
    await net.rwpeer("stop net")
    net.check(await net.until("it has finished", lambda status: status["model_sha256"]))
    await net.rwpeer("export net --out second.safetensors")
    await net.rwpeer("start net --weights second.safetensors --updates 300")
    net.check(
        await net.until("it ends", lambda s: s["run"] == 3 and len(s["metrics"]["peers"]) == 4)
    )
    if ended := [name for name, daemon in net.daemons.items() if daemon.poll() is not None]:
        raise RuntimeError(f"These daemons have ended: {ended}")
    print(f"{links.dropped:,} of {links.packets:,} packets were dropped.")


async def main() -> None:
    with tempfile.TemporaryDirectory() as root, LossyLinks(_DELAY_S, _LOSS) as links:
        try:
            await _operate(Path(root), links)
        except RuntimeError, TimeoutError:
            for log in Path(root).glob("*.log"):
                print(log.read_text()[-3000:])
            raise


if __name__ == "__main__":
    asyncio.run(main())
