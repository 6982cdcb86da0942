"""Dialling a peer by name, and the one call that needs nothing else: its status."""

import asyncio
import json
import time

import grpc

from peer.errors import RunError
from peer.folder import Keys, Member, PeerFolder
from peer.protocol.status import Status
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.identity import certified_name
from peer.transport.options import channel_options

STATUS_TIMEOUT_S = 5
_REDIAL_S = 0.5


def dial(keys: Keys, name: str, address: str) -> grpc.aio.Channel:
    """Whoever answers at the address has to prove that it is `name`."""
    credentials = grpc.ssl_channel_credentials(keys.authority, keys.private_key, keys.certificate)
    options = channel_options(certified_name(name))
    # With the scheme spelt out, a host called "unix" or "dns" is still a host.
    return grpc.aio.secure_channel(f"dns:///{address}", credentials, options)


async def ask_status(folder: PeerFolder, patience_s: float = 0) -> Status:
    """With patience, it waits for a daemon that is still starting."""
    member, deadline_s = folder.config.members[folder.me], time.monotonic() + patience_s
    while True:
        try:
            return await _ask_status(folder, member)
        except RunError:
            if time.monotonic() >= deadline_s:
                raise
        await asyncio.sleep(_REDIAL_S)


async def _ask_status(folder: PeerFolder, member: Member) -> Status:
    async with dial(folder.keys(), member.name, member.address) as channel:
        try:
            reply = await PeerStub(channel).Status(pb.Empty(), timeout=STATUS_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            raise RunError(
                f"{member.name} does not answer at {member.address}. Is `rwpeer serve` running? "
                f"({error.details()})"
            ) from None
    status: Status = json.loads(reply.json)
    return status
