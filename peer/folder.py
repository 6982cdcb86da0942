"""A peer's folder: all that one host needs to take part. docs/files.md gives the format."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ValidationError, model_validator

from peer.charter import Charter, read_charter
from peer.disk import FolderDisk, write_durably
from peer.errors import UserError
from peer.protocol.graph import Graph
from peer.protocol.values import Rules
from peer.settings import Settings, explain
from peer.store import StateStore
from peer.text_files import read_toml

FOLDER_FORMAT = 1
CONFIG_FILE, CHARTER_FILE = "peer.toml", "charter"
STATE_FOLDER = "state"
AUTHORITY_FILE, KEY_FILE = "ca.pem", "key.pem"
OPERATOR = "operator"


class PeerConfig(Charter):
    """The charter at the time that the folder was written, and what is this host's own."""

    name: str
    listen: str

    @model_validator(mode="after")
    def _is_a_member(self) -> Self:
        if self.name not in self.graph.names:
            raise ValueError(f"'{self.name}' is not among the members")
        return self

    def under(self, charter: Charter) -> Self:
        """Raises `UserError` where the charter asks what no charter may."""
        if self.name not in charter.graph.names:
            raise UserError(f"it has no member '{self.name}'")
        # A host may know another by an address of its own.
        addresses = {(member.name, member.joined): member.address for member in self.members}
        members = tuple(
            member.model_copy(
                update={"address": addresses.get((member.name, member.joined), member.address)}
            )
            for member in charter.members
        )
        settings = self.settings.for_run(charter.settings, charter.imposed)
        return self.changed(**charter.fields | {"members": members, "settings": settings})


class Keys(NamedTuple):
    """In PEM."""

    authority: bytes
    own: bytes  # the private key and its certificate, in one file so that a renewal is atomic


@dataclass(frozen=True)
class Folder:
    """A peer's, or the operator's."""

    path: Path
    config: Charter
    signed: bytes = b""  # the charter as it travels, once there has been an amendment

    @property
    def graph(self) -> Graph:
        return self.config.graph

    @property
    def starting_weights(self) -> Path | None:
        weights = self.config.starting_weights
        return weights.file_in(self.path) if weights else None

    def keys(self) -> Keys:
        files = [self.path / name for name in (AUTHORITY_FILE, KEY_FILE)]
        try:
            keys = Keys(*(file.read_bytes() for file in files))
            # gRPC would report bad keys as a connection that fails.
            ssl.create_default_context(cafile=files[0]).load_cert_chain(files[1])
        except ssl.SSLError:
            raise UserError(f"The keys in {self.path} are damaged or do not match.") from None
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return keys

    def keep_charter(self) -> None:
        write_durably(self.path / CHARTER_FILE, self.signed)
        for file in set(self.path.glob("start-*.safetensors")) - {self.starting_weights}:
            file.unlink()


@dataclass(frozen=True)
class PeerFolder(Folder):
    config: PeerConfig

    @classmethod
    def open(cls, path: Path) -> PeerFolder:
        config = written_config(path)
        if not (path / CHARTER_FILE).exists():
            return cls(path, config)
        kept = kept_charter(path)
        is_newer = kept.config.edition > config.edition
        return cls(path, config.under(kept.config) if is_newer else config, kept.signed)

    @property
    def me(self) -> int:
        return self.graph.names.index(self.config.name)

    @property
    def is_member(self) -> bool:
        return self.config.members[self.me].standing == "member"

    @property
    def shards(self) -> int:
        """Into how many parts `partition` cuts the data: the members at the run's start."""
        return self.config.settings.peers or len(self.graph)

    @property
    def shard(self) -> int:
        return self.me % self.shards

    @property
    def settings(self) -> Settings:
        config = self.config
        return config.settings.with_data_for(config.data_for or config.settings.task)

    @property
    def rules(self) -> Rules:
        return self.config.settings.rules._replace(stopped=self.config.stopped)

    @property
    def state_path(self) -> Path:
        number, run = self.config.run_number, self.config.run
        return self.path / (STATE_FOLDER if number == 1 else f"{STATE_FOLDER}-{number}-{run}")

    @property
    def disk(self) -> FolderDisk:
        return FolderDisk(self.state_path)

    @property
    def store(self) -> StateStore:
        return StateStore(self.disk, self.config.run)

    def stores(self) -> dict[int, StateStore]:
        """Of every run that has left a state here, and of the present one, by number."""
        found = {
            int(path.name.split("-")[1]): path
            for path in self.path.glob(f"{STATE_FOLDER}-[0-9]*-*")
        }
        if (self.path / STATE_FOLDER).exists():
            found[1] = self.path / STATE_FOLDER
        stores = {number: StateStore(FolderDisk(path), None) for number, path in found.items()}
        return stores | {self.config.run_number: self.store}


def written_config(path: Path) -> PeerConfig:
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
        return PeerConfig.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{file}: {' '.join(map(explain, error.errors()))}") from None


def kept_charter(path: Path) -> Folder:
    signed = (path / CHARTER_FILE).read_bytes()
    try:
        return Folder(path, read_charter(signed), signed)
    except UserError as error:
        raise UserError(
            f"{path / CHARTER_FILE} cannot be read: {error}. Upgrade rwpeer, or copy that file "
            "from another member."
        ) from None


def operators_folder(path: Path) -> Folder | None:
    """That in `path`, which is the one that `init` wrote or the operator's own."""
    for each in (path, path / OPERATOR):
        if (each / CHARTER_FILE).is_file() and not (each / CONFIG_FILE).exists():
            return kept_charter(each)
    return None


def any_folder(path: Path) -> Folder:
    return operators_folder(path) or PeerFolder.open(path)


def write_key(folder: Path, pem: bytes, name: str = KEY_FILE) -> None:
    write_durably(folder / name, pem)
    (folder / name).chmod(0o600)
