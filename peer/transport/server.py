"""The calls that a peer answers, for members only and within limits."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any, Protocol, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from peer.errors import RunError, UserError
from peer.folder import PeerFolder
from peer.protocol.gossip import BEATS_PER_TIMEOUT, SLOW_SILENCE_S
from peer.protocol.status import Status
from peer.protocol.values import STALL_TIMEOUTS, Copy, Heartbeat, Receipt, Verdict
from peer.transport import options
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated import rwpeer_pb2_grpc as rpc
from peer.transport.identity import certified_name
from peer.transport.messages import Decoder, MalformedError, encode_receipt, printable
from peer.transport.survey import Surveyor
from peer.transport.terms import Terms
from peer.wire.buffers import new_buffer
from peer.wire.codec import WHOLE, Codec, Codecs, Label, LacksBaseError
from peer.wire.layout import BadPayloadError

ADMITTED = "admitted"
Context = grpc.aio.ServicerContext[Any, Any]
Message = TypeVar("Message")


class Listener(Protocol):
    def heard(self, sender: int, heartbeat: Heartbeat) -> None: ...
    def offered(self, copy: Copy) -> asyncio.Future[Receipt]: ...
    def status(self) -> Status: ...
    async def adopt(self, schema: bytes, schema_checksum: bytes) -> Codec:
        """Builds the model for it. Raises `BadPayloadError`."""


class Servicer(rpc.PeerServicer):
    def __init__(
        self,
        folder: PeerFolder,
        terms: Terms,
        codecs: Codecs,
        surveyor: Surveyor,
        listener: Listener,
    ) -> None:
        names, settings = folder.graph.names, folder.config.settings
        self._members = {certified_name(name).encode(): peer for peer, name in enumerate(names)}
        self._me, self._terms, self._listener = folder.me, terms, listener
        self._codecs, self._surveyor = codecs, surveyor
        self._decoder = Decoder(len(names), settings.updates)
        self.stall_s = STALL_TIMEOUTS * settings.failure_timeout_s
        self._progress_s = settings.failure_timeout_s / BEATS_PER_TIMEOUT
        self._sending: set[int] = set()
        self._gossiping: dict[int, Context] = {}

    async def Status(self, request: pb.Empty, context: Context) -> pb.StatusReply:
        await self._caller(context)
        return pb.StatusReply(json=json.dumps(self._listener.status()))

    async def Survey(self, request: pb.Tree, context: Context) -> pb.Description:
        await self._agree(await self._caller(context), request.hello, context)
        try:
            return pb.Description(json=await self._surveyor.gather(self._decoder.tree(request)))
        except (RunError, MalformedError) as error:
            await context.abort(grpc.StatusCode.ABORTED, printable(str(error)))

    async def Gossip(self, request_iterator: AsyncIterator[pb.Pulse], context: Context) -> pb.Empty:
        sender = await self._caller(context)
        try:
            opening = await _next(request_iterator, self.stall_s)
            await self._agree(sender, opening.hello, context)
            await context.send_initial_metadata([(ADMITTED, "yes")])
            self._gossiping[sender] = context
            while True:
                pulse = await _next(request_iterator, self.stall_s + SLOW_SILENCE_S)
                if self._gossiping[sender] is not context:
                    break  # a newer call has replaced this one
                self._listener.heard(sender, self._decoder.heartbeat(pulse.heartbeat))
                await asyncio.sleep(options.MIN_HEARTBEAT_GAP_S)
        except (EOFError, TimeoutError):
            pass
        except MalformedError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.Empty()

    async def ReceiveModel(  # type: ignore[override]  # gRPC also takes `context.write`
        self, request_iterator: AsyncIterator[pb.Parcel], context: Context
    ) -> None:
        sender = await self._caller(context)
        if sender in self._sending or len(self._sending) >= options.MAX_TRANSFERS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many transfers at once")
        self._sending.add(sender)
        try:
            codec, label, copy = await self._take(sender, request_iterator, context)
            # The daemon owns the commit, so a sender that hangs up cannot cut it short.
            answer = encode_receipt(await self._reassuring(self._listener.offered(copy), context))
            if answer.verdict == pb.Receipt.STORED and codec.codes(label.journey):
                await asyncio.to_thread(codec.settle, sender, label)
        except LacksBaseError:
            answer = pb.Receipt(verdict=pb.Receipt.LACKS_BASE)
        except (MalformedError, BadPayloadError) as error:
            answer = _refusal(f"the payload is bad: {error}")
        except (EOFError, TimeoutError):
            answer = _refusal("the transfer stalled or ended early")
        finally:
            self._sending.discard(sender)
        await context.write(answer)

    async def _take(
        self, sender: int, parcels: AsyncIterator[pb.Parcel], context: Context
    ) -> tuple[Codec, Label, Copy]:
        header = (await _next(parcels, self.stall_s)).header
        if not 0 < header.ByteSize() <= options.MAX_HEADER_BYTES:
            raise MalformedError(f"expected a header of up to {options.MAX_HEADER_BYTES} bytes")
        await self._agree(sender, header.hello, context)
        journey = self._decoder.journey(header.journey)
        label = Label(
            journey, header.base_checksum, header.weights_checksum, header.schema_checksum
        )
        if (codec := self._codecs.find(label.schema_checksum)) is None:
            await context.write(pb.Receipt(verdict=pb.Receipt.LACKS_SCHEMA))
            schema = (await _next(parcels, self.stall_s)).schema
            adopting = asyncio.ensure_future(self._listener.adopt(schema, label.schema_checksum))
            codec = await self._reassuring(adopting, context)
        is_whole, model_bytes = label.base_checksum == WHOLE, codec.size_bytes
        if not (model_bytes if is_whole else 1) <= header.size_bytes <= model_bytes:
            raise MalformedError(f"{header.size_bytes} bytes for a model of {model_bytes}")
        base = None if is_whole else await asyncio.to_thread(codec.base, sender, label)
        await context.write(pb.Receipt())
        payload, missing_bytes = new_buffer(header.size_bytes), header.size_bytes
        told_s = time.monotonic()
        while missing_bytes:
            chunk = (await _next(parcels, self.stall_s)).chunk
            if not min(options.MIN_CHUNK_BYTES, missing_bytes) <= len(chunk) <= missing_bytes:
                raise MalformedError(f"a chunk of {len(chunk)} bytes, with {missing_bytes} to come")
            payload[-missing_bytes:][: len(chunk)] = chunk
            missing_bytes -= len(chunk)
            if time.monotonic() - told_s > self._progress_s:
                await context.write(pb.Receipt())
                told_s = time.monotonic()

        def unpack() -> Copy:
            copy = codec.unpack(label, payload, base)
            codec.remember(sender, label, copy.weights)
            return copy

        unpacking = asyncio.ensure_future(asyncio.to_thread(unpack))
        return codec, label, await self._reassuring(unpacking, context)

    async def _reassuring(self, work: asyncio.Future[Message], context: Context) -> Message:
        """A slow disk is no stall."""
        while not (await asyncio.wait([work], timeout=self._progress_s))[0]:
            await context.write(pb.Receipt())
        return work.result()

    async def _caller(self, context: Context) -> int:
        identity = next(iter(context.peer_identities() or []), b"")
        if identity not in self._members:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "the caller is not a member")
        return self._members[identity]

    async def _agree(self, sender: int, hello: pb.Hello, context: Context) -> None:
        if sender == self._me:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "two peers have the same key")
        if hello != self._terms.hello:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._terms.json)


def _refusal(reason: str) -> pb.Receipt:
    return encode_receipt(Receipt(Verdict.REFUSED, None, reason))


async def _next(messages: AsyncIterator[Message], timeout_s: float) -> Message:
    async with asyncio.timeout(timeout_s):
        if (message := await anext(messages, None)) is None:
            raise EOFError
        return message


async def start_server(folder: PeerFolder, servicer: Servicer) -> grpc.aio.Server:
    server = grpc.aio.server(
        options=options.server_options(servicer.stall_s),
        maximum_concurrent_rpcs=options.max_calls(len(folder.graph)),
    )
    rpc.add_PeerServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    keys = folder.keys()
    credentials = grpc.ssl_server_credentials(
        [(keys.private_key, keys.certificate)], keys.authority, require_client_auth=True
    )
    try:
        server.add_secure_port(folder.config.listen, credentials)
    except RuntimeError:
        raise UserError(f"Cannot listen on {folder.config.listen}: the port is taken.") from None
    await server.start()
    return server
