"""Keeps up with a live network: one peer's status, and the records of every peer that answers."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable

from peer.charter import Member
from peer.errors import RunError, UserError
from peer.folder import Folder, PeerFolder
from peer.history import Record
from peer.protocol.status import Status
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.options import FOLLOW_WAIT_S
from peer.transport.remote import ANSWER_S, Remote, best_status, remotes_of

_STATUS_S = 1.0
_RECORDS_S = 0.2  # the least time between two calls to a peer
_REDIAL_S = 2.0
_STATUSES_PER_POOR_CONTACT = 10


class Follower:
    def __init__(self, folder: Folder, via: str | None = None) -> None:
        remotes_of(folder, via)  # a mistake in either shows now
        self.folder, self._via = folder, via
        self.status: Status | None = None
        self.silence = ""  # why the status is out of date
        # Of the present run, as they came in. `at_s` is on this process's monotonic clock.
        self.records: list[Record] = []
        self.on_run_over: Callable[[], None] = lambda: None  # before the next takes its place
        self._cursors: dict[str, pb.Cursor] = {}
        self._tasks: dict[Remote, asyncio.Task[None]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._group:
            while True:
                try:
                    await self._follow_status()
                except (RunError, UserError) as error:  # that of `via` may be removed
                    self.silence = str(error).partition("\n")[0]
                    await asyncio.sleep(_REDIAL_S)

    async def _follow_status(self) -> None:
        """Stays with one peer, on one connection, for as long as that reaches most others."""
        contact, status = await best_status(self.folder, self._via)
        poor = 0
        async with contact.calling() as stub:
            while poor < _STATUSES_PER_POOR_CONTACT:
                if status["edition"] > self.folder.config.edition:
                    newest = await contact.newest(self.folder)
                    if newest.config.run != self.folder.config.run:
                        self.on_run_over()
                        self.records, self._cursors = [], {}
                    self.folder = newest
                self.status, self.silence = status, ""
                self._follow_members(contact)
                poor += len(status["up"]) <= len(status["down"])
                await asyncio.sleep(_STATUS_S)
                status = json.loads((await stub.Status(pb.Empty(), timeout=ANSWER_S)).json)

    def _follow_members(self, contact: Remote) -> None:
        def remote(member: Member) -> Remote:
            is_own = isinstance(self.folder, PeerFolder) and member.name == contact.member.name
            address = contact.member.address if is_own else member.address
            return Remote(contact.keys, member.model_copy(update={"address": address}))

        wanted = {remote(m) for m in self.folder.config.members if m.standing != "removed"}
        for gone in self._tasks.keys() - wanted:
            self._tasks.pop(gone).cancel()
        for new in wanted - self._tasks.keys():
            self._tasks[new] = self._group.create_task(self._follow_records(new))

    async def _follow_records(self, remote: Remote) -> None:
        name = remote.member.name
        while True:
            with contextlib.suppress(RunError):
                async with remote.calling() as stub:
                    while True:
                        cursor = self._cursors.get(name, pb.Cursor())
                        answer = await stub.Follow(cursor, timeout=FOLLOW_WAIT_S + 2 * ANSWER_S)
                        if answer.run != self.folder.config.run:
                            break
                        self._cursors[name], now_s = answer.next, time.monotonic()
                        for record in json.loads(answer.json):
                            self.records.append({"at_s": now_s - record.pop("age_s")} | record)
                        await asyncio.sleep(_RECORDS_S)
            await asyncio.sleep(_REDIAL_S)

    def of_kind(self, *kinds: str) -> list[Record]:
        """In the run's order, with `seconds` from the first record in place of `at_s`."""
        zero_s = min((record["at_s"] for record in self.records), default=0)
        chosen = [record for record in self.records if record["kind"] in kinds]
        return [
            {"kind": record["kind"], "seconds": round(record["at_s"] - zero_s, 3)}
            | {key: value for key, value in record.items() if key != "at_s"}
            for record in sorted(
                chosen, key=lambda record: (record.get("updates", 0), record["at_s"])
            )
        ]
