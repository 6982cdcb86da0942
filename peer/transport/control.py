"""The calls for watching and steering a peer, which it answers in a run and outside one."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

import grpc

from peer import signing
from peer.errors import UserError
from peer.history import History
from peer.live_folder import LiveFolder
from peer.protocol.status import Status
from peer.stored_models import stored_model
from peer.transport.amendments import Amendments, Messages
from peer.transport.gate import Context, Gate
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated import rwpeer_pb2_grpc as rpc
from peer.transport.messages import printable
from peer.transport.options import FOLLOW_WAIT_S, MIN_CHUNK_BYTES


class Control(rpc.ControlServicer):
    def __init__(self, folder: LiveFolder, status: Callable[[], Status], history: History) -> None:
        self._folder, self._status, self._history = folder, status, history
        self._run = folder.now.config.run  # that of the history
        self._gate = Gate(folder)
        self._amendments = Amendments(folder, self._gate)
        self._next_key = signing.new_key()

    async def Status(self, request: pb.Empty, context: Context) -> pb.Json:
        await self._gate.member_or_operator(context)
        return pb.Json(json=json.dumps(self._status()).encode())

    async def Follow(self, request: pb.Cursor, context: Context) -> pb.Records:
        await self._gate.member_or_operator(context)
        history = self._history
        records = await history.after(request.count * (request.life == history.life), FOLLOW_WAIT_S)
        cursor = pb.Cursor(life=history.life, count=history.count)
        return pb.Records(next=cursor, run=self._run, json=json.dumps(records).encode())

    async def ReadCharter(self, request: pb.Empty, context: Context) -> pb.Blob:
        await self._gate.member_or_operator(context)
        return pb.Blob(content=self._folder.now.signed)

    async def Amend(  # type: ignore[override]  # gRPC also takes `context.write`
        self, request_iterator: Messages, context: Context
    ) -> None:
        await self._amendments.take(request_iterator, context)

    async def NewKey(self, request: pb.Empty, context: Context) -> pb.Blob:
        await self._gate.operator(context)
        self._next_key = signing.new_key()
        return pb.Blob(content=signing.public_pem(self._next_key))

    async def Certify(self, request: pb.Blob, context: Context) -> pb.Empty:
        await self._gate.operator(context)
        if not signing.certifies(request.content, self._next_key):
            await context.abort(grpc.StatusCode.ABORTED, "the certificate is for another key")
        self._folder.replace_key(signing.private_pem(self._next_key) + request.content)
        return pb.Empty()

    async def Export(self, request: pb.Wanted, context: Context) -> AsyncIterator[pb.Exported]:
        await self._gate.operator(context)
        try:
            model = await asyncio.to_thread(stored_model, self._folder.now, request.run_number)
            yield pb.Exported(
                stamp=pb.Stamp(**model.copy.journey.stamp._asdict()), about=model.about
            )
            content = b"" if request.without_file else await asyncio.to_thread(model.file_content)
        except UserError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, printable(str(error)))
        for start in range(0, len(content), MIN_CHUNK_BYTES):
            yield pb.Exported(chunk=content[start : start + MIN_CHUNK_BYTES])
