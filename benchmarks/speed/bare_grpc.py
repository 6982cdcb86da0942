"""The floor of a hop: a state dict as safetensors, streamed over mutual TLS, parsed and synced."""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import safetensors.torch
from torch import Tensor

from orchestrator.certificates import Authority
from peer.disk import write_durably
from peer.folder import Keys
from peer.transport.identity import certified_name

_CHUNK_BYTES = 256 * 2**10
_WARM_UP_HOPS = 2


def hop_s(state: dict[str, Tensor], hops: int) -> float:
    authority, spawn = Authority.create("floor"), multiprocessing.get_context("spawn")
    here, there = spawn.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        receiver = spawn.Process(
            target=_receive, args=(authority.issue(certified_name("b")), Path(folder), there)
        )
        receiver.start()
        try:
            times_s = asyncio.run(
                _send(authority.issue(certified_name("a")), here.recv(), state, hops)
            )
        finally:
            receiver.kill()
            receiver.join()
    return statistics.median(times_s[_WARM_UP_HOPS:])


async def _send(keys: Keys, port: int, state: dict[str, Tensor], hops: int) -> list[float]:
    credentials = grpc.ssl_channel_credentials(keys.authority, keys.own, keys.own)
    options = [
        ("grpc.ssl_target_name_override", certified_name("b")),
        ("grpc.enable_http_proxy", 0),
    ]
    times_s = []
    async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        take: Any = channel.stream_unary("/Floor/Take")
        for _ in range(_WARM_UP_HOPS + hops):
            began_s = time.perf_counter()
            content = safetensors.torch.save(state)
            starts = range(0, len(content), _CHUNK_BYTES)
            await take(content[i : i + _CHUNK_BYTES] for i in starts)
            times_s.append(time.perf_counter() - began_s)
    return times_s


def _receive(keys: Keys, folder: Path, parent: Connection) -> None:
    async def take(chunks: AsyncIterator[bytes], context: object) -> bytes:
        content = b"".join([chunk async for chunk in chunks])
        safetensors.torch.load(content)
        write_durably(folder / "model", content)
        return b""

    async def serve() -> None:
        methods: Any = {"Take": grpc.stream_unary_rpc_method_handler(take)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Floor", methods)])
        own = [(keys.own, keys.own)]
        credentials = grpc.ssl_server_credentials(own, keys.authority, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", credentials)
        await server.start()
        parent.send(port)
        await server.wait_for_termination()

    asyncio.run(serve())
