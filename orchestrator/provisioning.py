"""Writes one self-contained folder per peer."""

import itertools
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from orchestrator.certificates import Authority
from orchestrator.hosts import MAX_PORT
from orchestrator.tables import OPERATOR
from orchestrator.task_files import task_files
from orchestrator.topology import build_graph
from peer import folder as files
from peer.disk import write_durably
from peer.errors import UserError
from peer.folder import Keys, Member, PeerConfig, PeerFolder
from peer.protocol.graph import Graph
from peer.settings import OUTAGE_SETTINGS, Settings

LOOPBACK = "127.0.0.1"


def new_run_id() -> str:
    return secrets.token_hex(8)


def init_network(
    root: Path, settings: Settings, hosts: dict[str, str] | None, base_port: int
) -> list[PeerFolder]:
    """Peers on `hosts`, or on this machine's loopback ports."""
    graph = build_graph(settings, list(hosts) if hosts else None)
    settings = settings.for_peers(len(graph))
    if given := [key for key in OUTAGE_SETTINGS if getattr(settings, key)]:
        raise UserError(f"'{given[0]}' stages faults in `run` and `simulate`, not on real hosts.")
    if not hosts and base_port + len(graph) - 1 > MAX_PORT:
        raise UserError(f"{len(graph)} ports from {base_port} would pass the last, {MAX_PORT}.")
    if not hosts and settings.data and not Path(settings.data).exists():
        raise UserError(f"The data is missing: {settings.data} does not exist.")
    sources = task_files(settings.task)
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UserError(f"{root} exists and is not an empty folder. Nothing was overwritten.")

    if sources:
        data = settings.data or (None if hosts else str(sources[0].parent))
        settings = settings.model_copy(update={"task": sources[0].name, "data": data})
    addresses = (
        list(hosts.values())
        if hosts
        else [f"{LOOPBACK}:{base_port + i}" for i in range(len(graph))]
    )
    run = new_run_id()
    write_keys(root, run, graph.names)
    folders = write_configs(root, run, settings, graph, addresses)
    for folder, source in itertools.product(folders, sources):
        target = folder.path / source.relative_to(sources[0].parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    return folders


def write_keys(root: Path, run: str, names: Sequence[str]) -> None:
    authority = Authority.create(run)
    write_key_files(root / OPERATOR, authority.own_keys)
    for name in names:
        write_key_files(root / name, authority.issue(name))


def write_key_files(path: Path, keys: Keys) -> None:
    # The model is kept here too, and is no more public than the key.
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(path / files.AUTHORITY_FILE, keys.authority)
    write_durably(path / files.CERTIFICATE_FILE, keys.certificate)
    write_durably(path / files.KEY_FILE, keys.private_key)
    (path / files.KEY_FILE).chmod(0o600)


def write_configs(
    root: Path, run: str, settings: Settings, graph: Graph, addresses: Sequence[str]
) -> list[PeerFolder]:
    members = tuple(
        Member(
            name=name,
            address=address,
            sends_to=tuple(graph.names[other] for other in sorted(graph.successors[peer])),
            share=graph.shares[peer] if graph.shares else None,
        )
        for peer, (name, address) in enumerate(zip(graph.names, addresses, strict=True))
    )
    folders, common = [], ""
    for member in members:
        config = PeerConfig.model_construct(
            run=run,
            name=member.name,
            listen=_listen(member.address),
            settings=settings,
            members=members,
        )
        shared = {"settings", "members"}
        common = common or tomli_w.dumps(config.model_dump(include=shared, exclude_none=True))
        text = f"{tomli_w.dumps(config.model_dump(exclude=shared))}\n{common}"
        write_durably(root / member.name / files.CONFIG_FILE, text.encode())
        folders.append(PeerFolder(root / member.name, config))
    return folders


def _listen(address: str) -> str:
    """A host often does not own the address that others know it by."""
    host, _, port = address.rpartition(":")
    on_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    return address if on_loopback else f"[::]:{port}"
