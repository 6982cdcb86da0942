"""Calls to one other peer: its heartbeats, and hand-offs."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from peer.charter import Member
from peer.live_folder import LiveFolder
from peer.protocol.values import STALL_TIMEOUTS, Copy, Heartbeat, Receipt, Verdict
from peer.transport.channels import dial
from peer.transport.courier import Courier
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.messages import (
    Decoder,
    encode_heartbeat,
    printable,
)
from peer.transport.options import CHUNK_S, MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from peer.transport.streams import CALL_FAILURES
from peer.transport.terms import Terms
from peer.transport.transfer import Transfer
from peer.wire.codec import Codecs, Packet

ADMITTED = "admitted"
_MAX_QUEUED_HEARTBEATS = 32  # what is dropped, the digests bring back


@dataclass(frozen=True)
class Caller:
    """What all of a peer's links share, and its server."""

    folder: LiveFolder
    courier: Courier
    terms: Terms
    decoder: Decoder
    codecs: Codecs
    failure_timeout_s: float


class _Coding(NamedTuple):
    copy: Copy
    first: asyncio.Future[Packet]
    others: Iterator[Packet]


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
        self._generation = self._redials = 0
        self._saying_goodbye = False
        self._coding: _Coding | None = None
        self._chunk_bytes = MIN_CHUNK_BYTES

    def beat(self, *heartbeats: Heartbeat) -> None:
        self._heartbeats.extend(heartbeats)
        self._queued.set()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._pump_heartbeats())

    def amend(self, member: Member) -> None:
        before, self._member = self._member, member
        if member.standing == "removed":
            self.disconnect()
        elif (member.key_id, member.address) != (before.key_id, before.address):
            self.redial()
        self._notice("")  # what still holds comes up again with the next heartbeat

    def redial(self) -> None:
        """One end has a new certificate. A transfer under way may finish."""
        self._redials += 1
        if self._pump is not None:
            self._pump.cancel()
        self._pump = None
        self._close_idle_channel()
        self.beat()

    def disconnect(self) -> None:
        """Transfers under way end as if they had stalled."""
        self._generation += 1
        self._heartbeats.clear()
        self.redial()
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
        return dial(self._caller.folder.keys, self._member)

    async def _pump_heartbeats(self) -> None:
        while self._heartbeats:
            async with self._dial() as channel:
                if not await self._stream_heartbeats(PeerStub(channel)):
                    self._heartbeats.clear()

    async def _stream_heartbeats(self, stub: PeerStub) -> bool:
        """Returns whether any got through, in which case the peer may just have restarted."""
        courier, worked = self._caller.courier, False
        try:
            await courier.inform(self._member.name)
            call = stub.Gossip()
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
                    await courier.inform(self._member.name)  # the heartbeat may name a new member
                    async with asyncio.timeout(self._stall_s):
                        await call.write(pb.Pulse(heartbeat=encode_heartbeat(heartbeat)))
                    worked = True
                    if self._heartbeats[0] is heartbeat:
                        self._heartbeats.popleft()
            await call.done_writing()
            await call
        except CALL_FAILURES as error:
            self._explain(error)
            courier.doubt(self._member.name)
            self._queued.set()
        return worked

    def connect(self) -> None:
        """Ahead of a hand-off, which then need not wait for TCP and TLS."""
        if self._idle is None:
            self._keep_idle(channel := self._dial())
            channel.get_state(try_to_connect=True)

    def code_ahead(self, copy: Copy | None) -> None:
        """Begins the coding for a hand-off that is likely to come, or forgets it."""
        self._coding = copy and self._code(copy)

    def _code(self, copy: Copy) -> _Coding:
        packets = self._caller.codecs.of(copy.schema).packets(self._peer, copy)
        first = asyncio.get_running_loop().run_in_executor(None, next, packets)
        return _Coding(copy, first, packets)

    def hand_off(self, copy: Copy) -> Awaitable[tuple[Receipt, int]]:
        """The outcome, and how many bytes of payload were sent."""
        ahead, self._coding = self._coding, None
        if ahead and ahead.copy.is_same(copy):
            return self._hand_off(ahead)
        return self._hand_off(self._code(copy))

    async def _hand_off(self, coding: _Coding) -> tuple[Receipt, int]:
        codec = self._caller.codecs.of(coding.copy.schema)
        generation, sent_bytes = self._generation, 0
        packet: Packet | None = await coding.first
        while packet and generation == self._generation:
            journey = coding.copy.journey.after_sending(sent_bytes + len(packet.payload))
            label = packet.label._replace(journey=journey)
            receipt, size_bytes = await self._deliver(packet._replace(label=label))
            sent_bytes += size_bytes
            if receipt is not None:
                if receipt.verdict is Verdict.STORED and codec.codes(journey):
                    await asyncio.to_thread(codec.settle, self._peer, label)
                return receipt, sent_bytes
            packet = await asyncio.to_thread(next, coding.others, None)
        return Receipt(Verdict.REFUSED, None, "the link fell silent"), sent_bytes

    async def _deliver(self, packet: Packet) -> tuple[Receipt | None, int]:
        """No receipt if the receiver lacks the packet's base."""
        codec = self._caller.codecs.of(packet.schema)
        redials, began_s = self._redials, time.monotonic()

        async def remember() -> None:
            if codec.codes(packet.label.journey):
                await asyncio.to_thread(codec.remember, self._peer, packet.label, packet.weights)

        # One that was dialled ahead in vain would fail at once, though the peer may be back.
        if self._idle and self._idle[0].get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self._close_idle_channel()
        channel = self._take_idle_channel() or self._dial()
        transfer = Transfer(packet, PeerStub(channel), remember, self._chunk_bytes)
        self._chunk_bytes = MIN_CHUNK_BYTES
        try:
            async with asyncio.timeout(self._stall_s) as deadline:
                self._deadlines.add(deadline)
                try:
                    answer = await transfer.run(self._caller.terms, lambda: self._extend(deadline))
                finally:
                    self._deadlines.discard(deadline)
            lacks_base = answer.verdict == pb.Receipt.LACKS_BASE
            receipt = None if lacks_base else self._caller.decoder.receipt(answer)
        except CALL_FAILURES as error:
            await channel.close()
            whole = transfer.sent_bytes == len(packet.payload)
            receipt = Receipt(
                Verdict.UNKNOWN if whole else Verdict.REFUSED, None, self._explain(error)
            )
        else:
            fitting_bytes = int(CHUNK_S * transfer.sent_bytes / (time.monotonic() - began_s))
            self._chunk_bytes = min(max(MIN_CHUNK_BYTES, fitting_bytes), MAX_CHUNK_BYTES)
            self._keep_idle(channel)
            if redials != self._redials:
                self._close_idle_channel()
        return receipt, transfer.sent_bytes

    def _keep_idle(self, channel: grpc.aio.Channel) -> None:
        """Only briefly: a NAT forgets an idle connection without telling either end."""
        self._close_idle_channel()
        keep_s = self._caller.failure_timeout_s
        expiry = asyncio.get_running_loop().call_later(keep_s, self._close_idle_channel)
        self._idle = (channel, expiry)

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
        if refusal := self._caller.terms.refusal(self._member, error):
            self._notice(refusal)
        return refusal or printable(error.details() or "")
