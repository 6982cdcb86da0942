"""Takes in a newer charter, from the operator or from a member who passes it on."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from pathlib import Path

import grpc

from peer.charter import StartingWeights, number_of, read_charter
from peer.disk import FolderDisk
from peer.errors import UserError
from peer.folder import PeerFolder, written_config
from peer.live_folder import LiveFolder
from peer.protocol.values import STALL_TIMEOUTS
from peer.settings import CODE_SETTINGS
from peer.signing import is_authentic
from peer.transport.gate import NO_MEMBER, Context, Gate, names_of, numbers_by_name
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.identity import OPERATORS_NAME
from peer.transport.messages import printable
from peer.transport.options import LEAST_PATIENCE_S, MIN_CHUNK_BYTES
from peer.transport.streams import next_message

Messages = AsyncIterator[pb.Amendment]


class Amendments:
    def __init__(self, folder: LiveFolder, gate: Gate) -> None:
        self._folder, self._gate = folder, gate
        self._stall_s = STALL_TIMEOUTS * max(LEAST_PATIENCE_S, folder.now.rules.failure_timeout_s)
        self._turn = asyncio.Lock()  # so that the weights come once

    @property
    def _edition(self) -> int:
        return self._folder.now.config.edition

    async def take(self, messages: Messages, context: Context) -> None:
        """A new member, or one with a new certificate, is known only from the charter it brings."""
        try:
            if (await next_message(messages, self._stall_s)).edition > self._edition:
                await context.write(pb.Standing(edition=self._edition))
                signed = (await next_message(messages, self._stall_s)).signed
                await self._take_signed(signed, messages, context)
            else:
                await self._gate.member_or_operator(context)
        except EOFError, TimeoutError:
            await context.abort(grpc.StatusCode.ABORTED, "the charter stalled or ended early")
        except (UserError, OSError) as error:
            cause = printable(f"it cannot take the charter: {error}")
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, cause)
        await context.write(pb.Standing(edition=self._edition))

    async def _take_signed(self, signed: bytes, messages: Messages, context: Context) -> None:
        if not is_authentic(signed, self._folder.keys.authority):
            raise UserError("it does not bear the operator's signature")
        charter, path, caller = read_charter(signed), self._folder.now.path, names_of(context)
        if not caller & {OPERATORS_NAME, *numbers_by_name(charter)}:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, NO_MEMBER)
        amended = PeerFolder(path, written_config(path).under(charter), signed)
        # From a member it is taken in any case, or this peer would stay behind for good.
        if OPERATORS_NAME in caller and charter.run != self._folder.now.config.run:
            _check_task(amended)
        async with asyncio.timeout(self._stall_s):
            await self._turn.acquire()
        try:
            # Another operator may have been told already that their edition of this number holds.
            is_rival = number_of(charter.edition) == number_of(self._edition)
            if charter.edition > self._edition and not (is_rival and OPERATORS_NAME in caller):
                if (weights := charter.starting_weights) and not weights.file_in(path).exists():
                    await self._receive(weights, weights.file_in(path), messages, context)
                self._folder.adopt(amended)
        finally:
            self._turn.release()

    async def _receive(
        self, weights: StartingWeights, target: Path, messages: Messages, context: Context
    ) -> None:
        unfinished, missing_bytes = target.with_name(".start.tmp"), weights.size_bytes
        digest, disk = hashlib.sha256(), FolderDisk(target.parent)
        try:
            with unfinished.open("wb") as file:
                while missing_bytes:
                    await context.write(pb.Standing(edition=self._edition, wants_weights=True))
                    chunk = (await next_message(messages, self._stall_s)).chunk
                    if len(chunk) != min(MIN_CHUNK_BYTES, missing_bytes):
                        raise UserError("the starting weights have another size than it says")
                    digest.update(chunk)
                    missing_bytes -= file.write(chunk)
            if digest.hexdigest() != weights.sha256:
                raise UserError("the starting weights do not match their checksum")
            await asyncio.to_thread(disk.sync, unfinished.name)
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)


def _check_task(folder: PeerFolder) -> None:
    for key in CODE_SETTINGS:
        if (name := getattr(folder.settings, key)).endswith(".py") and not (
            folder.path / name
        ).is_file():
            files = ", ".join(sorted(file.name for file in folder.path.glob("*.py"))) or "none"
            raise UserError(f"its folder has no {key} file {name} (it has {files})")
