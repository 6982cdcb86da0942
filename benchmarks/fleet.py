"""Real `rwpeer serve` processes on loopback, to disturb and to watch. The tests use it too."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.launcher import reserve_port
from orchestrator.provisioning import init_network
from peer.addresses import LOOPBACK
from peer.errors import RunError
from peer.folder import PeerFolder
from peer.protocol.status import Status
from peer.settings import parse_settings
from peer.transport.remote import ask_status

RWPEER = str(Path(sys.executable).with_name("rwpeer"))
_VISIT_LINE = re.compile(r"^(\S+ \S+) \S+ INFO trained to (\d+) of", re.MULTILINE)
_POLL_S = 0.05


class LoggedVisit(NamedTuple):
    ended_s: float  # on the wall clock
    peer: int
    updates: int


class Fleet(ExitStack):
    def __init__(self, root: Path, peers: int, **settings: Any) -> None:
        super().__init__()
        self.addresses = [self.spare_address() for _ in range(peers)]
        hosts = {f"peer-{peer}": address for peer, address in enumerate(self.addresses)}
        self.folders = init_network(root, parse_settings(settings), hosts, base_port=0)
        self.root = root
        self.command = [RWPEER, "serve"]
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.callback(lambda: self.kill(*self.processes))

    def __enter__(self) -> Self:
        return self

    @property
    def everyone(self) -> range:
        return range(len(self.folders))

    def spare_address(self) -> str:
        return f"{LOOPBACK}:{self.enter_context(reserve_port()).getsockname()[1]}"

    def start(self, *peers: int, environment: dict[str, str] | None = None) -> None:
        for peer in peers or self.everyone:
            path = self.folders[peer].path
            self.processes[peer] = self.launch(path, path.with_suffix(".log"), environment or {})

    def launch(
        self, folder: Path, log: Path, environment: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        with log.open("ab") as file:
            return subprocess.Popen(
                [*self.command, folder], stderr=file, env=os.environ | environment
            )

    def kill(self, *peers: int) -> None:
        for peer in peers:
            self.processes[peer].kill()
        for peer in peers:
            self.processes.pop(peer).wait()

    def freeze(self, peer: int) -> None:
        self.processes[peer].send_signal(signal.SIGSTOP)

    def thaw(self, peer: int) -> None:
        self.processes[peer].send_signal(signal.SIGCONT)

    def switch(self, name: str, *peers: int, on: bool = True) -> None:
        """Makes tests/tiny_task.py misbehave on these peers, or on all."""
        for peer in peers or self.everyone:
            file = self.folders[peer].path / name
            file.touch() if on else file.unlink(missing_ok=True)

    async def hold_at(self, peer: int) -> None:
        """Returns once the walk is stuck in a visit to this peer."""
        self.switch("held", peer, on=False)
        self.switch("hold", peer)
        await self.until(peer, lambda _: (self.folders[peer].path / "held").exists())

    def log(self, peer: int) -> str:
        file = self.folders[peer].path.with_suffix(".log")
        return file.read_text() if file.exists() else ""

    def visits(self) -> list[LoggedVisit]:
        """All that were completed, in order of time."""
        return sorted(
            LoggedVisit(datetime.fromisoformat(time).timestamp(), peer, int(updates))
            for peer in self.everyone
            for time, updates in _VISIT_LINE.findall(self.log(peer))
        )

    async def status(self, peer: int) -> Status | None:
        try:
            return await ask_status(PeerFolder.open(self.folders[peer].path))
        except RunError:
            return None

    async def until(
        self, peer: int, holds: Callable[[Status], object], timeout_s: float = 60
    ) -> Status:
        status = None
        try:
            async with asyncio.timeout(timeout_s):
                while not ((status := await self.status(peer)) and holds(status)):
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            exits = {number: process.poll() for number, process in self.processes.items()}
            if status is None and exits.get(peer, 0) is None:
                self.processes[peer].send_signal(signal.SIGABRT)  # logs where each thread stands
                self.thaw(peer)
                self.processes[peer].wait()
            about = f"peer-{peer} says {status}; exit statuses {exits}"
            raise TimeoutError(f"{about}\n{self.log(peer)[-6000:]}") from None
        return status

    async def finished(self, peers: Iterable[int] | None = None, timeout_s: float = 60) -> Status:
        """Waits until all these peers, or all that run, have the same final model."""
        peers = list(self.processes if peers is None else peers)
        async with asyncio.timeout(timeout_s + 1):
            while True:
                statuses = [
                    await self.until(p, lambda s: s["model_sha256"], timeout_s) for p in peers
                ]
                if len({status["model_sha256"] for status in statuses}) == 1:
                    return statuses[0]
