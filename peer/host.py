"""One process of a peer: its server, its charter, and its daemon if it has a part in the run."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from grpc_health.v1 import health, health_pb2_grpc

from peer.errors import UserError
from peer.folder import PeerFolder
from peer.history import History
from peer.live_folder import LiveFolder
from peer.protocol.events import Store
from peer.protocol.node import Node
from peer.protocol.status import State, Status, status_of
from peer.protocol.values import Copy, Journey
from peer.transport.channels import listen
from peer.transport.control import Control
from peer.transport.courier import Courier
from peer.transport.gate import Gate
from peer.transport.generated import rwpeer_pb2_grpc as rpc
from peer.transport.messages import printable
from peer.transport.server import Refuser

if TYPE_CHECKING:
    from peer.daemon import Daemon


class Aside(NamedTuple):
    """Why a peer has no daemon."""

    state: State
    reason: str


LOADING = Aside("loading", "it is loading the run")
REMOVED = Aside("removed", "the operator has removed it")
Part = Callable[[LiveFolder, Courier, History], "Daemon"] | Aside
_RETRY_S = 600  # a task may have failed on a download, or a disk that was not mounted yet
_SPREAD_TIMEOUTS = 6
_LAST_ANSWERS_S = 1.0
_log = logging.getLogger(__name__)


def failed(cause: str) -> Aside:
    return Aside("failed", printable(f"its task cannot be loaded: {cause}"))


class Host:
    def __init__(self, folder: PeerFolder, part: Part) -> None:
        self._folder, self.history = LiveFolder(folder), History()
        self._courier = Courier(self._folder)
        self._daemon, self._aside = None, part if isinstance(part, Aside) else LOADING
        try:
            if not isinstance(part, Aside):
                self._daemon = part(self._folder, self._courier, self.history)
                self._folder.on_key = self._daemon.redial
        except UserError as error:
            if folder.config.run_number == 1:
                raise
            _log.error("the run cannot be loaded: %s", error)
            self._aside = failed(str(error))
        self._failure = self._aside.reason if self._aside.state == "failed" else ""
        self._folder.on_charter = self._amend
        self._outlived = False  # the charter calls for another process
        self._leaving, self._ended = asyncio.Event(), asyncio.Event()

    async def run(self) -> bool:
        """Returns whether a fresh process is to follow."""
        server, daemon = listen(self._folder), self._daemon
        peer = daemon.servicer if daemon else Refuser(Gate(self._folder), self._failure)
        rpc.add_PeerServicer_to_server(peer, server)
        rpc.add_ControlServicer_to_server(Control(self._folder, self.status, self.history), server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        await server.start()
        status, address = self.status(), self._folder.now.config.listen
        if status["state"] != "loading":
            text = "listening on %s in run %d, at %d updates"
            _log.info(text, address, status["run"], status["updates"], extra={"event": "listening"})
        try:
            if daemon:
                daemon.start()
                await daemon.wait_until_ended()
            else:
                await self._stand_by()
            if self._outlived:  # it would otherwise cross the network at one restart per link
                leaving = asyncio.create_task(self._leaving.wait())
                await asyncio.wait([self._courier.spread(), leaving], return_when="FIRST_COMPLETED")
        finally:
            await server.stop(_LAST_ANSWERS_S if self._outlived else None)
        return not self._leaving.is_set()

    def leave(self) -> None:
        self._leaving.set()
        self._ended.set()
        if self._daemon:
            self._daemon.leave()

    def status(self) -> Status:
        if self._daemon and not self._outlived:
            return self._daemon.status()
        state, reason = LOADING if self._outlived else self._aside
        folder = self._folder.now
        nothing = Store(Copy(Journey.start(0), b""))
        alone = Node(folder.graph, folder.me, folder.rules, 0, nothing, 0, 0)
        status = status_of(alone, None, folder.config.run_number, folder.config.edition)
        return status | {"state": state, "reason": reason, "up": [], "down": []}

    async def _stand_by(self) -> None:
        """With no heartbeats to carry it, the charter is offered around from time to time."""
        period_s = _SPREAD_TIMEOUTS * self._folder.now.rules.failure_timeout_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_S if self._failure else None):
                while not self._ended.is_set():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._ended.wait(), period_s)
                        return
                    if self._failure:
                        self._courier.spread(around_silence=True)

    def _amend(self, before: PeerFolder) -> None:
        folder = self._folder.now
        config, names = folder.config, before.graph.names
        text = "the operator has amended the charter: run %d%s, %d members"
        about = (config.run_number, ", stopped" * config.stopped, len(config.staying))
        _log.info(text, *about, extra={"event": "amended"})
        self._outlived |= (
            config.run != before.config.run
            or folder.graph.names[: len(names)] != names  # two operators at once
            or (folder.is_member != before.is_member and (folder.is_member or not self._daemon))
        )
        if self._outlived:
            self._ended.set()
            if self._daemon:
                self._daemon.end()
        elif self._daemon:
            self._daemon.amend(folder)
        self._courier.spread()
