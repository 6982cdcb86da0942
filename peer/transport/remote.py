"""Asking running peers, with a member's keys or the operator's."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import grpc

from peer.addresses import LOOPBACK, host_and_port, joined
from peer.charter import Member, read_charter
from peer.errors import RunError, UserError, suggest
from peer.folder import Folder, Keys, PeerFolder
from peer.protocol.status import Status
from peer.transport.channels import dial
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import ControlStub
from peer.transport.messages import printable

ANSWER_S = 5
_REDIAL_S = 0.5
_NEXT_CALL_S = 0.25  # as in Happy Eyeballs: a peer that is down costs that much
_MAX_CALLS_S = 4.0
_CAUSES_SHOWN = 3


class RefusedError(RunError):
    """The peer has answered, with no."""


class Remote(NamedTuple):
    keys: Keys
    member: Member

    @asynccontextmanager
    async def calling(self) -> AsyncIterator[Any]:
        """Gives a `ControlStub`. Raises `RunError`."""
        try:
            async with dial(self.keys, self.member) as channel:
                yield ControlStub(channel)
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            raise self.explained(error) from None

    def explained(self, error: Exception) -> RunError:
        name, cause = self.member.name, str(error) or "it fell silent"
        if isinstance(error, grpc.aio.AioRpcError):
            cause = printable(error.details() or "")
            if error.code() in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.NOT_FOUND):
                return RefusedError(f"{name} says: {cause}")
        return RunError(
            f"{name} does not answer at {self.member.address}. Is `rwpeer serve` running? ({cause})"
        )

    async def status(self) -> Status:
        async with self.calling() as stub:
            status: Status = json.loads((await stub.Status(pb.Empty(), timeout=ANSWER_S)).json)
        return status

    async def newest(self, known: Folder) -> Folder:
        """The folder under this peer's charter, unless that is older."""
        async with self.calling() as stub:
            signed = (await stub.ReadCharter(pb.Empty(), timeout=6 * ANSWER_S)).content
        from peer.signing import is_authentic  # `status` starts faster without it

        if not is_authentic(signed, self.keys.authority):
            return known
        if (charter := read_charter(signed)).edition <= known.config.edition:
            return known
        if isinstance(known, PeerFolder):
            return PeerFolder(known.path, known.config.under(charter), signed)
        return Folder(known.path, charter, signed)


def remotes_of(folder: Folder, via: str | None = None) -> list[Remote]:
    """Whom to ask: the one named, a peer's folder's own peer, or else any member."""
    keys, config = folder.keys(), folder.config
    if via is not None:
        if (member := config.member(via)) is None:
            raise UserError(f"There is no member '{via}'.{suggest(via, config.graph.names)}")
        return [Remote(keys, member)]
    if not isinstance(folder, PeerFolder):
        return [Remote(keys, member) for member in config.staying]
    # Behind a NAT, a host may not reach itself at the address that the others use.
    member, (host, port) = config.members[folder.me], host_and_port(folder.config.listen)
    here = joined(LOOPBACK if host in ("::", "0.0.0.0") else host, port)
    addresses = dict.fromkeys([member.address, here])
    return [Remote(keys, member.model_copy(update={"address": each})) for each in addresses]


async def best_answer[Answer](
    remotes: Iterable[Remote],
    ask: Callable[[Remote], Awaitable[Answer]],
    is_good: Callable[[Answer], bool],
    rank: Callable[[Answer], Any],
) -> tuple[Remote, Answer]:
    """The first good one, or else the best of all. Raises `RunError`."""
    waiting = list(remotes)[::-1]
    gap_s = min(_NEXT_CALL_S, _MAX_CALLS_S / len(waiting))
    calls: dict[asyncio.Future[Answer], Remote] = {}
    answers: list[tuple[Remote, Answer]] = []
    failures: list[RunError] = []
    try:
        while waiting or calls:
            if waiting:
                remote = waiting.pop()
                calls[asyncio.ensure_future(ask(remote))] = remote
            ended, _ = await asyncio.wait(calls, timeout=gap_s, return_when="FIRST_COMPLETED")
            for call in ended:
                try:
                    answers.append((calls.pop(call), call.result()))
                except RunError as error:
                    failures.append(error)
            if good := [each for each in answers if is_good(each[1])]:
                return good[0]
    finally:
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    if answers:
        return max(answers, key=lambda each: rank(each[1]))
    if refusal := next((error for error in failures if isinstance(error, RefusedError)), None):
        raise refusal
    raise RunError("\n".join(map(str, failures[:_CAUSES_SHOWN])))


async def best_status(folder: Folder, via: str | None = None) -> tuple[Remote, Status]:
    """Where there is a choice, that of a peer that reaches most of the others."""

    def is_good(status: Status) -> bool:
        is_current = status["run"] >= folder.config.run_number
        reaches_most = len(status["up"]) > len(status["down"])
        return isinstance(folder, PeerFolder) or (is_current and reaches_most)

    remotes = remotes_of(folder, via)
    try:
        return await best_answer(
            remotes, Remote.status, is_good, lambda s: (s["run"], len(s["up"]))
        )
    except RunError:
        if isinstance(folder, PeerFolder) or (newer := await _newer(folder, remotes)) is folder:
            raise
    return await best_status(newer, via)


async def _newer(folder: Folder, remotes: list[Remote]) -> Folder:
    """Renewals may have left this folder behind. A charter is signed: any certificate will do."""
    by_name = [
        Remote(keys, member.model_copy(update={"key_id": ""}))
        for keys, member in remotes
        if member.key_id
    ]
    with suppress(RunError):
        if by_name:
            return (await best_answer(by_name, lambda r: r.newest(folder), bool, bool))[1]
    return folder


async def ask_status(folder: Folder, patience_s: float = 0, via: str | None = None) -> Status:
    """With patience, it waits for a daemon that is still starting."""
    deadline_s = time.monotonic() + patience_s
    while True:
        try:
            return (await best_status(folder, via))[1]
        except RunError as error:
            if time.monotonic() >= deadline_s or isinstance(error, RefusedError):
                raise
        await asyncio.sleep(_REDIAL_S)
