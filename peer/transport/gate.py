"""Who is calling, by the certificate and the charter now in force."""

from typing import Any

import grpc

from peer.charter import Charter
from peer.live_folder import LiveFolder
from peer.transport.identity import OPERATORS_NAME, certified_name

Context = grpc.aio.ServicerContext[Any, Any]
NO_MEMBER = "the caller is not a member, or its certificate has been replaced"


def numbers_by_name(charter: Charter) -> dict[str, int]:
    return {
        certified_name(member.name, member.key_id): peer
        for peer, member in enumerate(charter.members)
        if member.standing != "removed"
    }


def names_of(context: Context) -> set[str]:
    """A renewed certificate also bears the first name and the last, which no longer count."""
    return {name.decode() for name in context.peer_identities() or ()}


class Gate:
    def __init__(self, folder: LiveFolder) -> None:
        self._folder = folder
        self._edition = -1
        self._numbers: dict[str, int] = {}

    def number(self, names: set[str]) -> int | None:
        if self._edition != (charter := self._folder.now.config).edition:
            self._edition, self._numbers = charter.edition, numbers_by_name(charter)
        return next((self._numbers[name] for name in names if name in self._numbers), None)

    async def member(self, context: Context, names: set[str] | None = None) -> int:
        if (peer := self.number(names or names_of(context))) is None:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, NO_MEMBER)
        return peer

    async def member_or_operator(self, context: Context) -> None:
        if OPERATORS_NAME not in (names := names_of(context)):
            await self.member(context, names)

    async def operator(self, context: Context) -> None:
        if OPERATORS_NAME not in names_of(context):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this needs the operator's key")
