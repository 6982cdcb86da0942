"""The calls of a run that a peer answers, for members only and within limits."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn, Protocol

import grpc

from peer.errors import RunError
from peer.protocol.gossip import BEATS_PER_TIMEOUT, SLOW_SILENCE_S
from peer.protocol.values import STALL_TIMEOUTS, Copy, Heartbeat, Receipt, Verdict
from peer.transport import options
from peer.transport.client import ADMITTED, Caller
from peer.transport.gate import Context, Gate, names_of
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated import rwpeer_pb2_grpc as rpc
from peer.transport.messages import MalformedError, encode_receipt, printable
from peer.transport.streams import next_message
from peer.transport.survey import Surveyor
from peer.wire.buffers import new_buffer
from peer.wire.codec import WHOLE, Codec, Label, LacksBaseError
from peer.wire.layout import BadPayloadError

# Builds the model for a schema with that checksum. Raises `BadPayloadError`.
Adopt = Callable[[bytes, bytes], Awaitable[Codec]]


class Listener(Protocol):
    def heard(self, sender: int, heartbeat: Heartbeat) -> None: ...
    def offered(self, copy: Copy) -> asyncio.Future[Receipt]: ...


class Servicer(rpc.PeerServicer):
    def __init__(
        self, caller: Caller, surveyor: Surveyor, adopt: Adopt, listener: Listener
    ) -> None:
        self._adopt = adopt
        self._folder, self._gate = caller.folder, Gate(caller.folder)
        self._run = caller.folder.now.config.run
        self._terms, self._decoder, self._codecs = caller.terms, caller.decoder, caller.codecs
        self._courier, self._surveyor, self._listener = caller.courier, surveyor, listener
        self._stall_s = STALL_TIMEOUTS * caller.failure_timeout_s
        self._progress_s = caller.failure_timeout_s / BEATS_PER_TIMEOUT
        self._sending: set[int] = set()
        self._gossiping: dict[int, Context] = {}

    async def Survey(self, request: pb.Tree, context: Context) -> pb.Json:
        await self._agree(await self._gate.member(context), request.hello, context)
        try:
            return pb.Json(json=await self._surveyor.gather(self._decoder.tree(request)))
        except (RunError, MalformedError) as error:
            await context.abort(grpc.StatusCode.ABORTED, printable(str(error)))

    async def Gossip(self, request_iterator: AsyncIterator[pb.Pulse], context: Context) -> pb.Empty:
        names = names_of(context)
        sender = await self._gate.member(context, names)
        try:
            opening = await next_message(request_iterator, self._stall_s)
            await self._agree(sender, opening.hello, context)
            await context.send_initial_metadata([(ADMITTED, "yes")])
            self._gossiping[sender] = context
            while True:
                pulse = await next_message(request_iterator, self._stall_s + SLOW_SILENCE_S)
                if self._gossiping[sender] is not context:
                    break  # a newer call has replaced this one
                await self._gate.member(context, names)
                self._listener.heard(sender, self._decoder.heartbeat(pulse.heartbeat))
                await asyncio.sleep(options.MIN_HEARTBEAT_GAP_S)
        except EOFError, TimeoutError:
            pass
        except MalformedError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.Empty()

    async def ReceiveModel(  # type: ignore[override]  # gRPC also takes `context.write`
        self, request_iterator: AsyncIterator[pb.Parcel], context: Context
    ) -> None:
        sender = await self._gate.member(context)
        if sender in self._sending or len(self._sending) >= options.MAX_TRANSFERS:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many transfers at once")
        self._sending.add(sender)
        try:
            codec, label, copy = await self._take(sender, request_iterator, context)
            await self._gate.member(context)  # it may have been removed meanwhile
            # The daemon owns the commit, so a sender that hangs up cannot cut it short.
            answer = encode_receipt(await self._reassuring(self._listener.offered(copy), context))
            if answer.verdict == pb.Receipt.STORED and codec.codes(label.journey):
                await asyncio.to_thread(codec.settle, sender, label)
        except LacksBaseError:
            answer = pb.Receipt(verdict=pb.Receipt.LACKS_BASE)
        except (MalformedError, BadPayloadError) as error:
            answer = _refusal(f"the payload is bad: {error}")
        except EOFError, TimeoutError:
            answer = _refusal("the transfer stalled or ended early")
        finally:
            self._sending.discard(sender)
        await context.write(answer)

    async def _take(
        self, sender: int, parcels: AsyncIterator[pb.Parcel], context: Context
    ) -> tuple[Codec, Label, Copy]:
        header = (await next_message(parcels, self._stall_s)).header
        if not 0 < header.ByteSize() <= options.MAX_HEADER_BYTES:
            raise MalformedError(f"expected a header of up to {options.MAX_HEADER_BYTES} bytes")
        await self._agree(sender, header.hello, context)
        journey = self._decoder.journey(header.journey)
        label = Label(
            journey, header.base_checksum, header.weights_checksum, header.schema_checksum
        )
        if (codec := self._codecs.find(label.schema_checksum)) is None:
            await context.write(pb.Receipt(verdict=pb.Receipt.LACKS_SCHEMA))
            schema = (await next_message(parcels, self._stall_s)).schema
            adopting = asyncio.ensure_future(self._adopt(schema, label.schema_checksum))
            codec = await self._reassuring(adopting, context)
        is_whole, model_bytes = label.base_checksum == WHOLE, codec.size_bytes
        if not (model_bytes if is_whole else 1) <= header.size_bytes <= model_bytes:
            raise MalformedError(f"{header.size_bytes} bytes for a model of {model_bytes}")
        base = None if is_whole else await asyncio.to_thread(codec.base, sender, label)
        await context.write(pb.Receipt())
        payload, missing_bytes = new_buffer(header.size_bytes), header.size_bytes
        told_s = time.monotonic()
        while missing_bytes:
            chunk = (await next_message(parcels, self._stall_s)).chunk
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

    async def _reassuring[Message](
        self, work: asyncio.Future[Message], context: Context
    ) -> Message:
        """A slow disk is no stall."""
        while not (await asyncio.wait([work], timeout=self._progress_s))[0]:
            await context.write(pb.Receipt())
        return work.result()

    async def _agree(self, sender: int, hello: pb.Hello, context: Context) -> None:
        if self._folder.now.config.run != self._run:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is changing its run")
        if sender == self._folder.now.me:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "two peers have the same key")
        if hello.edition < self._terms.hello.edition:
            self._courier.catch_up(self._folder.now.graph.names[sender])
        if self._terms.admit(hello):
            return
        if hello.edition != self._terms.hello.edition:  # nothing that the operator has to mend
            await context.abort(grpc.StatusCode.UNAVAILABLE, "one of the two is changing its run")
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._terms.json)


def _refusal(reason: str) -> pb.Receipt:
    return encode_receipt(Receipt(Verdict.REFUSED, None, reason))


class Refuser(rpc.PeerServicer):
    """Of a peer that has no part in the run. Its neighbours' `status` then gives the reason."""

    def __init__(self, gate: Gate, reason: str) -> None:
        self._gate, self._reason = gate, printable(reason)

    async def _refuse(self, request: object, context: Context) -> NoReturn:
        await self._gate.member(context)
        code = grpc.StatusCode.PERMISSION_DENIED if self._reason else grpc.StatusCode.UNAVAILABLE
        await context.abort(code, self._reason)

    Survey = Gossip = ReceiveModel = _refuse  # type: ignore[assignment]
