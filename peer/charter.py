"""What all members of a network go by: who they are, and the run. Only the operator amends it."""

import secrets
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from peer.errors import UserError
from peer.protocol.graph import Graph
from peer.settings import Positive, Settings, explain

CHARTER_FORMAT = 1
# Those of a host's own settings that a new run may set for all.
Imposed = Literal["weights", "precision", "start_timeout_s"]


class Member(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    address: str
    sends_to: tuple[str, ...]
    share: Positive | None = None  # given under Metropolis-Hastings
    # Within a run a removed member keeps its place, since peers go by their numbers.
    standing: Literal["member", "leaving", "removed"] = "member"
    key_id: str = ""  # only the certificate that bears it counts
    joined: int = 0  # the edition that gave it this address


class StartingWeights(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    sha256: str
    size_bytes: int

    def file_in(self, folder: Path) -> Path:
        return folder / f"start-{bytes.fromhex(self.sha256)[:8].hex()}.safetensors"


class Charter(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = CHARTER_FORMAT
    edition: int = 0  # the greater wins
    run: Annotated[str, Field(pattern="^[0-9a-z]{1,32}$")]  # it names a folder
    run_number: int = 1
    stopped: bool = False
    starting_weights: StartingWeights | None = None
    data_for: str = ""  # the task that the hosts' `data` was given for, if there have been others
    imposed: tuple[Imposed, ...] = ()
    settings: Settings
    members: tuple[Member, ...]

    @model_validator(mode="after")
    def _edges_end_at_members(self) -> Self:
        named = set[str]().union(*(member.sends_to for member in self.members))
        if strangers := named - {member.name for member in self.members}:
            raise ValueError(f"'{min(strangers)}' is not among the members")
        return self

    @cached_property
    def graph(self) -> Graph:
        members = self.members
        number = {member.name: index for index, member in enumerate(members)}
        shares = tuple(member.share or 1.0 for member in members)
        return Graph(
            names=tuple(member.name for member in members),
            successors=tuple(frozenset(number[n] for n in member.sends_to) for member in members),
            shares=shares if any(member.share for member in members) else None,
            removed=frozenset(number[m.name] for m in members if m.standing == "removed"),
        )

    @property
    def staying(self) -> list[Member]:
        return [member for member in self.members if member.standing == "member"]

    def member(self, name: str) -> Member | None:
        """Unless it has been removed."""
        return next((m for m in self.members if m.name == name and m.standing != "removed"), None)

    def neighbours_of(self, name: str) -> set[str]:
        names, neighbours = self.graph.names, self.graph.neighbours
        return {names[peer] for peer in neighbours[names.index(name)]} if name in names else set()

    @property
    def fields(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in type(self).model_fields}

    def changed(self, **fields: Any) -> Self:
        """`model_copy` would keep the cached graph."""
        return cast(Self, self.model_construct(**self.fields | fields))


def number_of(edition: int) -> int:
    return edition >> 32


def edition_after(edition: int) -> int:
    """Its low bits are random, so that of two operators' amendments all take the same."""
    return (number_of(edition) + 1 << 32) | secrets.randbits(32)


def read_charter(signed: bytes) -> Charter:
    """Of a line with the signature and then JSON. It does not check the signature."""
    try:
        charter = Charter.model_validate_json(signed.partition(b"\n")[2])
    except ValidationError as error:
        raise UserError(" ".join(map(explain, error.errors()[:3]))) from None
    if charter.format != CHARTER_FORMAT:
        raise UserError(f"it is in format {charter.format}, and this rwpeer reads {CHARTER_FORMAT}")
    return charter
