"""One packet on its way to a receiver."""

import asyncio
from collections.abc import Awaitable, Callable

from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.messages import MalformedError, encode_journey
from peer.transport.streams import CALL_FAILURES
from peer.transport.terms import Terms
from peer.wire.codec import Packet


class Transfer:
    def __init__(
        self,
        packet: Packet,
        stub: PeerStub,
        before_payload: Callable[[], Awaitable[None]],
        chunk_bytes: int,
    ) -> None:
        self._packet, self._before_payload = packet, before_payload
        self._chunk_bytes = chunk_bytes
        self._call = stub.ReceiveModel()
        self.sent_bytes = 0

    async def run(self, terms: Terms, progress: Callable[[], None]) -> pb.Receipt:
        label = self._packet.label
        header = pb.Header(
            hello=terms.hello,
            journey=encode_journey(label.journey),
            size_bytes=len(self._packet.payload),
            weights_checksum=label.weights_checksum,
            base_checksum=label.base_checksum,
            schema_checksum=label.schema_checksum,
        )
        await self._call.write(pb.Parcel(header=header))
        # The payload waits for the receiver's word, so a refusal or a dead host costs no bytes.
        answer = await self._read()
        if answer.verdict == pb.Receipt.LACKS_SCHEMA:
            await self._call.write(pb.Parcel(schema=self._packet.schema))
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
            for start in range(0, len(payload), self._chunk_bytes):
                chunk = bytes(payload[start : start + self._chunk_bytes])
                self.sent_bytes += len(chunk)
                await self._call.write(pb.Parcel(chunk=chunk))
        except CALL_FAILURES:
            pass  # the reader reports it
