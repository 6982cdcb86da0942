"""Calls to one other peer: its heartbeats, and hand-offs."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import grpc

from peer.folder import Keys, Member
from peer.protocol.values import STALL_TIMEOUTS, Copy, Heartbeat, Receipt, Verdict
from peer.transport.channels import dial
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.messages import (
    Decoder,
    MalformedError,
    encode_heartbeat,
    encode_journey,
    printable,
)
from peer.transport.options import CHUNK_BYTES
from peer.transport.server import ADMITTED
from peer.transport.terms import Terms
from peer.wire.codec import Codec, Packet

_MAX_QUEUED_HEARTBEATS = 32  # what is dropped, the digests bring back
# Writing to a call that has ended raises InvalidStateError.
_CALL_FAILURES = (grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError, MalformedError)


@dataclass(frozen=True)
class Caller:
    """What all of a peer's links share."""

    keys: Keys
    terms: Terms
    decoder: Decoder
    codec: Codec
    failure_timeout_s: float


class Link:
    """A channel that has failed is closed, so the protocol alone decides when to dial again."""

    def __init__(
        self, caller: Caller, peer: int, member: Member, notice: Callable[[str], None]
    ) -> None:
        """`notice` gets what the operator should know of this link, or "" once it works."""
        self._caller, self._peer, self._member, self._notice = caller, peer, member, notice
        self._stall_s = STALL_TIMEOUTS * caller.failure_timeout_s
        self._heartbeats: deque[Heartbeat] = deque(maxlen=_MAX_QUEUED_HEARTBEATS)
        self._queued = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None
        self._idle: tuple[grpc.aio.Channel, asyncio.TimerHandle] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._deadlines: set[asyncio.Timeout] = set()
        self._generation = 0
        self._saying_goodbye = False

    def beat(self, heartbeat: Heartbeat) -> None:
        self._heartbeats.append(heartbeat)
        self._queued.set()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._pump_heartbeats())

    def disconnect(self) -> None:
        """Transfers under way end as if they had stalled."""
        self._generation += 1
        self._heartbeats.clear()
        if self._pump is not None:
            self._pump.cancel()
        self._pump = None
        self._close_idle_channel()
        while self._deadlines:
            if not (deadline := self._deadlines.pop()).expired():
                deadline.reschedule(0)

    async def say_goodbye(self) -> None:
        """Returns when the queued heartbeats have arrived, or cannot."""
        self._saying_goodbye = True
        self._queued.set()
        if self._pump is not None:
            await self._pump

    def _dial(self) -> grpc.aio.Channel:
        return dial(self._caller.keys, self._member.name, self._member.address)

    async def _pump_heartbeats(self) -> None:
        while self._heartbeats:
            async with self._dial() as channel:
                if not await self._stream_heartbeats(PeerStub(channel)):
                    self._heartbeats.clear()

    async def _stream_heartbeats(self, stub: PeerStub) -> bool:
        """Returns whether any got through, in which case the peer may just have restarted."""
        call, worked = stub.Gossip(), False
        try:
            async with asyncio.timeout(self._caller.failure_timeout_s):
                await call.write(pb.Pulse(hello=self._caller.terms.hello))
                if not (await call.initial_metadata()).get(ADMITTED):
                    await call
            self._notice("")
            while self._heartbeats or not self._saying_goodbye:
                await self._queued.wait()
                self._queued.clear()
                while self._heartbeats:
                    heartbeat = self._heartbeats[0]
                    async with asyncio.timeout(self._stall_s):
                        await call.write(pb.Pulse(heartbeat=encode_heartbeat(heartbeat)))
                    worked = True
                    if self._heartbeats[0] is heartbeat:
                        self._heartbeats.popleft()
            await call.done_writing()
            await call
        except _CALL_FAILURES as error:
            self._explain(error)
            self._queued.set()
        return worked

    async def hand_off(self, copy: Copy) -> tuple[Receipt, int]:
        """The outcome, and how many bytes of payload were sent."""
        codec, generation, sent_bytes = self._caller.codec, self._generation, 0
        packets = codec.packets(self._peer, copy)
        while packet := await asyncio.to_thread(next, packets, None):
            if generation != self._generation:
                break
            journey = copy.journey.after_sending(sent_bytes + len(packet.payload))
            label = packet.label._replace(journey=journey)
            receipt, size_bytes = await self._deliver(packet._replace(label=label))
            sent_bytes += size_bytes
            if receipt is not None:
                if receipt.verdict is Verdict.STORED:
                    await asyncio.to_thread(codec.settle, self._peer, label)
                return receipt, sent_bytes
        return Receipt(Verdict.REFUSED, None, "the link fell silent"), sent_bytes

    async def _deliver(self, packet: Packet) -> tuple[Receipt | None, int]:
        """No receipt if the receiver lacks the packet's base."""
        channel = self._take_idle_channel() or self._dial()
        remember = partial(
            asyncio.to_thread,
            self._caller.codec.remember,
            self._peer,
            packet.label,
            packet.arriving.weights,
        )
        transfer, generation = _Transfer(packet, PeerStub(channel), remember), self._generation
        try:
            async with asyncio.timeout(self._stall_s) as deadline:
                self._deadlines.add(deadline)
                try:
                    answer = await transfer.run(self._caller.terms, lambda: self._extend(deadline))
                finally:
                    self._deadlines.discard(deadline)
            lacks_base = answer.verdict == pb.Receipt.LACKS_BASE
            receipt = None if lacks_base else self._caller.decoder.receipt(answer)
        except _CALL_FAILURES as error:
            await channel.close()
            whole = transfer.sent_bytes == len(packet.payload)
            receipt = Receipt(
                Verdict.UNKNOWN if whole else Verdict.REFUSED, None, self._explain(error)
            )
        else:
            # Kept only briefly: a NAT forgets an idle connection without telling either end.
            keep_s = self._caller.failure_timeout_s * (generation == self._generation)
            self._close_idle_channel()
            expiry = asyncio.get_running_loop().call_later(keep_s, self._close_idle_channel)
            self._idle = (channel, expiry)
        return receipt, transfer.sent_bytes

    def _take_idle_channel(self) -> grpc.aio.Channel | None:
        if self._idle is None:
            return None
        (channel, expiry), self._idle = self._idle, None
        expiry.cancel()
        return channel

    def _close_idle_channel(self) -> None:
        if channel := self._take_idle_channel():
            self._closing.add(task := asyncio.create_task(channel.close()))
            task.add_done_callback(self._closing.discard)

    def _extend(self, deadline: asyncio.Timeout) -> None:
        if deadline in self._deadlines and not deadline.expired():
            deadline.reschedule(asyncio.get_running_loop().time() + self._stall_s)

    def _explain(self, error: Exception) -> str:
        if not isinstance(error, grpc.aio.AioRpcError):
            return "the link fell silent" if isinstance(error, TimeoutError) else str(error)
        name, details = self._member.name, error.details() or ""
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            details = f"{name} differs in {self._caller.terms.differences(details)}"
        elif error.code() is grpc.StatusCode.PERMISSION_DENIED:
            details = f"{name} refuses it: {details}"
        elif "certificate" in details.lower() or "verification" in details.lower():
            details = f"{self._member.address} does not show this network's certificate for {name}"
        else:
            return printable(details)
        self._notice(printable(details))
        return printable(details)


class _Transfer:
    def __init__(
        self, packet: Packet, stub: PeerStub, before_payload: Callable[[], Awaitable[None]]
    ) -> None:
        self._packet, self._before_payload = packet, before_payload
        self._call = stub.ReceiveModel()
        self.sent_bytes = 0

    async def run(self, terms: Terms, progress: Callable[[], None]) -> pb.Receipt:
        label = self._packet.label
        header = pb.Header(
            hello=terms.hello,
            journey=encode_journey(label.journey),
            size_bytes=len(self._packet.payload),
            weights_sha256=label.weights_sha256,
            base_sha256=label.base_sha256,
        )
        await self._call.write(pb.Parcel(header=header))
        # The payload waits for the receiver's word, so a refusal or a dead host costs no bytes.
        answer = await self._read()
        writer = None
        try:
            while answer.verdict == pb.Receipt.PENDING:
                # Only the receiver knows whether bytes move: buffers hide it from the writer.
                progress()
                writer = writer or asyncio.create_task(self._write_payload())
                answer = await self._read()
        finally:
            if writer is not None:
                writer.cancel()
        return answer

    async def _read(self) -> pb.Receipt:
        answer = await self._call.read()
        if not isinstance(answer, pb.Receipt):
            raise MalformedError("the receiver gave no verdict")
        return answer

    async def _write_payload(self) -> None:
        await self._before_payload()
        payload = self._packet.payload
        try:
            for start in range(0, len(payload), CHUNK_BYTES):
                chunk = payload[start : start + CHUNK_BYTES]
                self.sent_bytes += len(chunk)
                await self._call.write(pb.Parcel(chunk=chunk))
        except _CALL_FAILURES:
            pass  # the reader reports it
