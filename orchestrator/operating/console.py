"""The operator's hold on a live network: its newest charter, and a peer to hand the next one to."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.certificates import Authority
from peer.charter import Charter, edition_after, number_of
from peer.errors import RunError, UserError
from peer.folder import CHARTER_FILE, OPERATOR, Folder, operators_folder
from peer.protocol.status import Status
from peer.signing import sign
from peer.transport.courier import deliver_charter
from peer.transport.options import MAX_MESSAGE_BYTES
from peer.transport.remote import RefusedError, Remote, best_status
from peer.transport.streams import CALL_FAILURES

_POLL_S = 0.25


def open_operators(path: Path) -> Folder:
    if (folder := operators_folder(path)) is None:
        raise UserError(
            f"This needs the operator's key: {path} is neither the folder that `init` wrote nor "
            f"its {OPERATOR}/."
        )
    return folder


class Console:
    contact: Remote
    status: Status

    def __init__(self, path: Path, via: str | None = None) -> None:
        self.folder, self._via = open_operators(path), via
        self.authority = Authority.load(self.folder.path)

    @property
    def charter(self) -> Charter:
        return self.folder.config

    async def connect(self) -> None:
        """Brings this folder and the contact to the newer of their charters."""
        self.contact, self.status = await best_status(self.folder, self._via)
        if self.status["edition"] > self.charter.edition:
            self.folder = await self.contact.newest(self.folder)
            self.folder.keep_charter()
        elif number_of(self.status["edition"]) < number_of(self.charter.edition):
            await self._deliver(self.folder)
        if not self.status["up"] or self.status["run"] != self.charter.run_number:
            self.status = (await best_status(self.folder))[
                1
            ]  # the contact knows nothing of the walk

    async def avoid(self, name: str) -> None:
        """Takes another contact, if this one is about to go."""
        if self.contact.member.name == name:
            others = tuple(member for member in self.charter.members if member.name != name)
            rest = Folder(self.folder.path, self.charter.changed(members=others))
            self.contact, self.status = await best_status(rest)
            self._via = self.contact.member.name

    def signed(self, **changes: object) -> Folder:
        charter = self.charter.changed(**{"edition": edition_after(self.charter.edition)} | changes)
        signed = sign(charter, self.authority.key)
        if len(signed) > MAX_MESSAGE_BYTES - 16:
            raise UserError(
                f"The {CHARTER_FILE} would be past the limit of {MAX_MESSAGE_BYTES >> 20} MiB: "
                "the graph has too many edges."
            )
        return Folder(self.folder.path, charter, signed)

    async def amend(self, amended: Folder) -> None:
        await self._deliver(amended)
        amended.keep_charter()
        self.folder = amended

    async def _deliver(self, folder: Folder) -> None:
        try:
            edition = await deliver_charter(folder, *self.contact)
        except CALL_FAILURES as error:
            failure = self.contact.explained(error)
            if isinstance(failure, RefusedError):
                raise UserError(f"{failure}. Nothing has changed.") from None
            raise RunError(
                f"{failure}\nThe change may have arrived: see `rwpeer status`."
            ) from None
        if edition != folder.config.edition:
            raise RunError("Another operator has just changed the network. Try again.")

    async def wait_until(self, holds: Callable[[Status], bool], patience_s: float) -> bool:
        """Whether the contact's status came to that in time."""
        deadline_s = time.monotonic() + patience_s
        while True:
            with contextlib.suppress(RunError):  # it may be loading a run
                self.status = await self.contact.status()
                if self.status["edition"] >= self.charter.edition and holds(self.status):
                    return True
            if time.monotonic() >= deadline_s:
                return False
            await asyncio.sleep(_POLL_S)
