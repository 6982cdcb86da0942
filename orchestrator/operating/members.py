"""`add`, `remove` and `renew`."""

import asyncio
import hashlib
import secrets
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator import provisioning
from orchestrator.operating.console import Console
from orchestrator.operating.mending import with_member, without_member
from orchestrator.systemd import write_unit
from peer.charter import Charter, Member, edition_after
from peer.errors import RunError, UserError, suggest
from peer.folder import Folder
from peer.settings import MAX_PEERS
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.identity import certified_name
from peer.transport.remote import ANSWER_S, Remote

_RENEWALS_AT_ONCE = 32


class Newcomer(NamedTuple):
    name: str
    address: str
    listen: str
    neighbours: Sequence[str] = ()
    share: float | None = None


def _next_key_id(member: Member) -> str:
    """Not drawn, so that two operators who renew at once cannot part a host from the charter."""
    return hashlib.sha256(certified_name(member.name, member.key_id).encode()).hexdigest()[:8]


def _member(charter: Charter, name: str) -> Member:
    if (member := charter.member(name)) is None:
        names = [member.name for member in charter.staying]
        raise UserError(f"There is no member '{name}'.{suggest(name, names)}")
    return member


async def add(console: Console, new: Newcomer, folder: Path) -> None:
    charter, edition = console.charter, edition_after(console.charter.edition)
    _check_newcomer(charter, new)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Give another with --out.")
    if (weights := console.folder.starting_weights) and not weights.exists():
        raise UserError(
            f"The host needs this run's starting weights. Copy {weights.name} into "
            f"{weights.parent}, from the folder that started the run or from any peer's."
        )
    member = Member(
        name=new.name,
        address=new.address,
        sends_to=(),
        share=new.share or statistics.mean(each.share or 1.0 for each in charter.staying),
        key_id=secrets.token_hex(4),
        joined=edition,
    )
    members = with_member(charter, member, new.neighbours)
    if new.share and not members[0].share:
        raise UserError("--share needs two-way edges, and transition = 'metropolis-hastings'.")
    amended = console.signed(edition=edition, members=members)
    try:
        _write_folder(console, amended, member, new.listen, folder)
        await console.amend(amended)
    except UserError, OSError:  # where the outcome is in doubt, the folder may be needed
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _check_newcomer(charter: Charter, new: Newcomer) -> None:
    for other in charter.members:
        is_there = other.standing != "removed"
        if other.name.lower() == new.name.lower() and (is_there or other.name != new.name):
            raise UserError(f"The name '{other.name}' is taken.")
        if other.address == new.address and is_there:
            raise UserError(f"{new.address} is the address of {other.name}.")
    for name in new.neighbours:
        if _member(charter, name).standing != "member":
            raise UserError(f"{name} is leaving.")
    if len(charter.members) >= MAX_PEERS:
        raise UserError(f"A run has at most {MAX_PEERS} members, removed ones included.")


def _write_folder(
    console: Console, amended: Folder, member: Member, listen: str, folder: Path
) -> None:
    keys = console.authority.issue(
        *(certified_name(member.name, each) for each in (member.key_id, ""))
    )
    provisioning.write_key_files(folder, keys)
    sources = [*amended.path.rglob("*.py"), *filter(None, [amended.starting_weights])]
    provisioning.copy_files({file.relative_to(amended.path): file for file in sources}, folder)
    Folder(folder, amended.config, amended.signed).keep_charter()
    write_unit(folder, member.name)
    text = provisioning.charter_as_toml(amended.config)
    provisioning.write_config(folder, amended.config, text, member.name, listen)


async def remove(console: Console, name: str, patience_s: float) -> bool:
    """Returns whether the host was gone before its certificate was withdrawn.

    It is first asked to finish its visit and to hand the model on, while the gap is closed.
    """
    charter, member = console.charter, _member(console.charter, name)
    if charter.staying == [member]:
        raise UserError(f"{name} is the last member.")
    await console.avoid(name)
    status = console.status
    has_gone = name not in status["up"]
    if patience_s:
        if (status["state"], status["holder"]) == ("paused", name):
            raise UserError(
                f"The run is paused, so {name} cannot hand on the model. First remove or bring "
                f"back {', '.join(status['down'])}. With --wait 0, its last visits are lost."
            )
        await console.amend(console.signed(members=without_member(charter, name)[0]))
        has_gone = await console.wait_until(lambda status: name not in status["up"], patience_s)
        await console.connect()
    await console.amend(console.signed(members=without_member(console.charter, name)[1]))
    return has_gone


async def renew(console: Console, names: Sequence[str]) -> dict[str, RunError]:
    """Returns why each host that keeps its old certificate does so.

    A host makes its key itself, so each has to be reached. Its new certificate counts under the
    old charter and the new, so the two can cross while the new one spreads.
    """
    charter, turns = console.charter, asyncio.Semaphore(_RENEWALS_AT_ONCE)
    renewed: dict[str, Member] = {}
    failures: dict[str, RunError] = {}

    async def one(member: Member) -> None:
        key_id = _next_key_id(member)
        certified = [
            certified_name(member.name, each) for each in dict.fromkeys([key_id, member.key_id, ""])
        ]
        try:
            async with turns, Remote(console.contact.keys, member).calling() as stub:
                public_key = (await stub.NewKey(pb.Empty(), timeout=2 * ANSWER_S)).content
                certificate = console.authority.certify(public_key, certified)
                await stub.Certify(pb.Blob(content=certificate), timeout=2 * ANSWER_S)
            renewed[member.name] = member.model_copy(update={"key_id": key_id})
        except RunError as error:
            failures[member.name] = error

    chosen = [_member(charter, name) for name in dict.fromkeys(names)] or charter.staying
    await asyncio.gather(*map(one, chosen))
    if renewed:
        members = tuple(renewed.get(member.name, member) for member in charter.members)
        await console.amend(console.signed(members=members))
    return failures
