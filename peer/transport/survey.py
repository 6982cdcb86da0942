"""Pools the hosts' descriptions of their data, along a tree, before the first update."""

import asyncio
from collections.abc import Mapping
from functools import cache

import grpc
from pydantic import ValidationError

from peer.errors import RunError, UserError
from peer.live_folder import LiveFolder
from peer.protocol.graph import explore
from peer.protocol.values import STALL_TIMEOUTS
from peer.tasks.surveyed import Surveyed
from peer.transport.channels import dial
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.terms import Terms

_PEERS_PER_STALL = 10


class Surveyor:
    def __init__(self, folder: LiveFolder, terms: Terms, data: Surveyed | None) -> None:
        self._folder, self._terms, self._data = folder, terms, data
        self._describe = cache(data.describe) if data else bytes

    async def schema(self, parents: Mapping[int, int]) -> bytes:
        """Raises `RunError` or `UserError`."""
        assert self._data is not None
        return self._data.schema(await self.gather(parents))

    async def gather(self, parents: Mapping[int, int]) -> bytes:
        """Of this peer and all below it. `parents` leads from each of those towards this one."""
        me, children = self._folder.now.me, dict[int, list[int]]()
        for peer, parent in parents.items():
            if peer != me:
                children.setdefault(parent, []).append(peer)

        async def ask(child: int) -> bytes:
            below = explore(child, lambda peer: children.get(peer, ()))[1:]
            try:
                return await self.ask(child, {peer: parents[peer] for peer in below})
            except grpc.aio.AioRpcError as error:
                relayed = error.code() is grpc.StatusCode.ABORTED
                silent = f"{self._folder.now.graph.names[child]} did not describe its data"
                raise RunError(error.details() if relayed else silent) from None

        own = asyncio.to_thread(self._describe)
        descriptions = await asyncio.gather(own, *map(ask, children.get(me, ())))
        try:
            return self._data.pool(descriptions) if self._data else b""
        except (ValidationError, UserError) as error:
            raise RunError(f"the hosts' descriptions do not pool: {error}") from None

    async def ask(self, peer: int, parents: Mapping[int, int]) -> bytes:
        config = self._folder.now.config
        stall_s = STALL_TIMEOUTS * config.settings.failure_timeout_s
        member, request = config.members[peer], pb.Tree(hello=self._terms.hello, parents=parents)
        async with dial(self._folder.keys, member) as channel:
            timeout_s = stall_s * (1 + len(parents) / _PEERS_PER_STALL)
            return (await PeerStub(channel).Survey(request, timeout=timeout_s)).json
