"""A peer's folder: all that one host needs to take part. docs/files.md gives the format."""

import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from peer.disk import FolderDisk
from peer.errors import UserError
from peer.protocol.graph import Graph
from peer.settings import Positive, Settings, explain
from peer.store import StateStore
from peer.text_files import read_toml

FOLDER_FORMAT = 1
CONFIG_FILE = "peer.toml"
STATE_FOLDER = "state"
AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"


class Member(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    address: str
    sends_to: tuple[str, ...]
    share: Positive | None = None  # given under Metropolis-Hastings


class PeerConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: int = FOLDER_FORMAT
    run: str
    name: str
    listen: str
    settings: Settings
    members: tuple[Member, ...]

    @model_validator(mode="after")
    def _names_are_members(self) -> Self:
        named = {self.name}.union(*(member.sends_to for member in self.members))
        if strangers := named - {member.name for member in self.members}:
            raise ValueError(f"'{min(strangers)}' is not among the members")
        return self


class Keys(NamedTuple):
    """In PEM."""

    authority: bytes
    certificate: bytes
    private_key: bytes


@dataclass(frozen=True)
class PeerFolder:
    path: Path
    config: PeerConfig

    @classmethod
    def open(cls, path: Path) -> "PeerFolder":
        file = path / CONFIG_FILE
        if not file.is_file():
            inside = min(path.glob(f"*/{CONFIG_FILE}"), default=None) or min(
                path.glob(f"peers/*/{CONFIG_FILE}"), default=None
            )
            hint = f"Did you mean {inside.parent}?" if inside else "`rwpeer init` writes them."
            raise UserError(f"{path} is not a peer's folder: it has no {CONFIG_FILE}. {hint}")
        values = read_toml(file)
        if values.get("format") != FOLDER_FORMAT:
            raise UserError(
                f"{file} is in format {values.get('format')}, and this rwpeer reads format "
                f"{FOLDER_FORMAT}. Upgrade rwpeer."
            )
        try:
            return cls(path, PeerConfig.model_validate(values))
        except ValidationError as error:
            raise UserError(f"{file}: {' '.join(map(explain, error.errors()))}") from None

    @cached_property
    def graph(self) -> Graph:
        members = self.config.members
        number = {member.name: index for index, member in enumerate(members)}
        shares = tuple(member.share or 1.0 for member in members)
        return Graph(
            names=tuple(member.name for member in members),
            successors=tuple(frozenset(number[n] for n in member.sends_to) for member in members),
            shares=shares if any(member.share for member in members) else None,
        )

    @property
    def me(self) -> int:
        return self.graph.names.index(self.config.name)

    @property
    def disk(self) -> FolderDisk:
        return FolderDisk(self.path / STATE_FOLDER)

    @property
    def store(self) -> StateStore:
        return StateStore(self.disk, self.config.run)

    def keys(self) -> Keys:
        files = [self.path / name for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)]
        try:
            keys = Keys(*(file.read_bytes() for file in files))
            # gRPC would report bad keys as a connection that fails.
            ssl.create_default_context(cafile=files[0]).load_cert_chain(files[1], files[2])
        except ssl.SSLError:
            raise UserError(f"The keys in {self.path} are damaged or do not match.") from None
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return keys
