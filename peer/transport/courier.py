"""Brings the charter, and a run's starting weights, to those who have an older one."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Coroutine

import grpc

from peer.charter import Member
from peer.folder import Folder, Keys
from peer.live_folder import LiveFolder
from peer.protocol.values import STALL_TIMEOUTS
from peer.transport.channels import dial
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import ControlStub
from peer.transport.messages import MalformedError
from peer.transport.options import LEAST_PATIENCE_S, MIN_CHUNK_BYTES
from peer.transport.streams import CALL_FAILURES


async def deliver_charter(folder: Folder, keys: Keys, member: Member) -> int:
    """Returns the edition that the member then has. Raises one of `CALL_FAILURES`."""
    async with dial(keys, member) as channel:
        call = ControlStub(channel).Amend(compression=grpc.Compression.Gzip)

        async def exchange(patience_s: float, *messages: pb.Amendment) -> pb.Standing:
            async with asyncio.timeout(patience_s):
                for message in messages:
                    with contextlib.suppress(asyncio.InvalidStateError):  # `read` says why
                        await call.write(message)
                if not isinstance(answer := await call.read(), pb.Standing):
                    raise MalformedError("it gave no answer to the charter")
                return answer

        async def write_weights() -> None:
            assert folder.starting_weights is not None
            with (
                contextlib.suppress(OSError, *CALL_FAILURES),  # the reader sees a stall
                folder.starting_weights.open("rb") as file,
            ):
                while chunk := file.read(MIN_CHUNK_BYTES):
                    await call.write(pb.Amendment(chunk=chunk))

        timeout_s = max(LEAST_PATIENCE_S, folder.config.settings.failure_timeout_s)
        edition, stall_s = folder.config.edition, STALL_TIMEOUTS * timeout_s
        standing = await exchange(timeout_s, pb.Amendment(edition=edition))
        if standing.edition < edition:
            standing = await exchange(stall_s, pb.Amendment(signed=folder.signed))
        if standing.wants_weights:
            writer = asyncio.create_task(write_weights())
            try:
                while standing.wants_weights:
                    standing = await exchange(stall_s)
            finally:
                writer.cancel()
        return standing.edition


class Courier:
    """It goes by names, since a new run renumbers the members."""

    def __init__(self, folder: LiveFolder) -> None:
        self._folder = folder
        self._editions: dict[str, int] = defaultdict(int)  # that each is known to have
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: set[asyncio.Task[None]] = set()

    async def inform(self, name: str) -> None:
        """Returns once that member has this one's edition. Raises one of `CALL_FAILURES`."""
        while self._editions[name] < self._folder.now.config.edition:
            async with self._turns[name]:
                folder, keys = self._folder.now, self._folder.keys
                if self._editions[name] >= (edition := folder.config.edition):
                    return
                if (member := folder.config.member(name)) is None:
                    raise MalformedError("it has been removed")
                self._editions[name] = await deliver_charter(folder, keys, member)
                if self._editions[name] < edition:
                    raise MalformedError("it has not taken the charter")

    def doubt(self, name: str) -> None:
        """It may come back from an older folder."""
        self._editions.pop(name, None)

    def catch_up(self, name: str) -> None:
        """For a caller that has shown an older edition."""
        if not self._turns[name].locked():
            self.doubt(name)
            self._begin(self._reach({name}, None))

    def spread(self, around_silence: bool = False) -> asyncio.Task[None]:
        """To the neighbours, and if so asked, to those beyond the ones that do not answer."""
        config = self._folder.now.config
        tried = {config.name} if around_silence else None
        return self._begin(self._reach(config.neighbours_of(config.name), tried))

    async def _reach(self, names: set[str], tried: set[str] | None) -> None:
        async def one(name: str) -> None:
            try:
                await self.inform(name)
            except CALL_FAILURES:
                if tried:
                    await self._reach(self._folder.now.config.neighbours_of(name) - tried, tried)

        if tried:
            tried |= names
        await asyncio.gather(*map(one, names))

    def _begin(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
