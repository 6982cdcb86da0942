"""Writes one self-contained folder per peer, and the operator's."""

import secrets
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tomli_w

from orchestrator.certificates import AUTHORITY_KEY_FILE, Authority
from orchestrator.hosts import listen_for
from orchestrator.systemd import write_unit
from orchestrator.task_files import task_files
from orchestrator.topology import build_graph
from peer import folder as files
from peer.addresses import LOOPBACK, MAX_PORT
from peer.catalog import OUTAGE_SETTINGS
from peer.charter import Charter, Member
from peer.disk import write_durably
from peer.errors import UserError
from peer.folder import OPERATOR, Folder, Keys, PeerConfig, PeerFolder, write_key
from peer.protocol.graph import Graph
from peer.settings import Settings
from peer.signing import sign
from peer.transport.identity import OPERATORS_NAME, certified_name


def new_run_id() -> str:
    return secrets.token_hex(8)


def refuse_rounds(settings: Settings) -> None:
    if settings.in_rounds:
        raise UserError(
            f"{settings.algorithm} needs a server or rounds, so only `rwpeer simulate` runs it."
        )


def refuse_unless_for_hosts(settings: Settings) -> None:
    refuse_rounds(settings)
    if given := [key for key in OUTAGE_SETTINGS if getattr(settings, key)]:
        raise UserError(f"'{given[0]}' stages faults in `run` and `simulate`, not on real hosts.")


def init_network(
    root: Path,
    settings: Settings,
    hosts: dict[str, str] | None,
    base_port: int,
    listens: Mapping[str, str] | None = None,
    later_tasks: Sequence[Path] = (),
) -> list[PeerFolder]:
    """Peers on `hosts`, or on this machine's loopback ports."""
    graph = build_graph(settings, list(hosts) if hosts else None)
    settings = settings.for_peers(len(graph)).model_copy(update={"peers": len(graph)})
    refuse_unless_for_hosts(settings)
    if not hosts and base_port + len(graph) - 1 > MAX_PORT:
        raise UserError(f"{len(graph)} ports from {base_port} would pass the last, {MAX_PORT}.")
    if not hosts and settings.data and not Path(settings.data).exists():
        raise UserError(f"The data is missing: {settings.data} does not exist.")
    sources = task_files(settings.task)
    others = [settings.algorithm, *(str(task.resolve()) for task in later_tasks)]
    code = _by_place([sources, *map(task_files, others)])
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UserError(f"{root} exists and is not an empty folder. Nothing was overwritten.")

    settings = settings.model_copy(update={"algorithm": Path(settings.algorithm).name})
    if sources:
        data = settings.data or (None if hosts else str(sources[0].parent))
        settings = settings.model_copy(update={"task": sources[0].name, "data": data})
    addresses = (
        list(hosts.values())
        if hosts
        else [f"{LOOPBACK}:{base_port + i}" for i in range(len(graph))]
    )
    charter = Charter(run=new_run_id(), settings=settings, members=members_of(graph, addresses))
    authority = Authority.create(charter.run)
    write_keys(root, authority, graph.names)
    folders = write_configs(root, charter, listens)
    for folder in folders:
        copy_files(code, folder.path)
        write_unit(folder.path, folder.config.name)
    write_key_files(root / OPERATOR, authority.issue(OPERATORS_NAME))
    write_key(root / OPERATOR, authority.pem, AUTHORITY_KEY_FILE)
    copy_files(code, root / OPERATOR)
    Folder(root / OPERATOR, charter, sign(charter, authority.key)).keep_charter()
    return folders


def _by_place(tasks: Iterable[list[Path]]) -> dict[Path, Path]:
    """Each task's files, by their place in a peer's folder."""
    places: dict[Path, Path] = {}
    for sources in tasks:
        for source in sources:
            if (
                other := places.setdefault(source.relative_to(sources[0].parent), source)
            ) != source:
                raise UserError(f"{source} and {other} would have one name in a peer's folder.")
    return places


def copy_files(sources: Mapping[Path, Path], folder: Path) -> None:
    for place, source in sources.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / place)


def write_keys(root: Path, authority: Authority, names: Sequence[str]) -> None:
    for name in names:
        write_key_files(root / name, authority.issue(certified_name(name)))


def write_key_files(path: Path, keys: Keys) -> None:
    # The model is kept here too, and is no more public than the key.
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(path / files.AUTHORITY_FILE, keys.authority)
    write_key(path, keys.own)


def members_of(graph: Graph, addresses: Sequence[str]) -> tuple[Member, ...]:
    return tuple(
        Member(
            name=name,
            address=address,
            sends_to=tuple(graph.names[other] for other in sorted(graph.successors[peer])),
            share=graph.shares[peer] if graph.shares else None,
        )
        for peer, (name, address) in enumerate(zip(graph.names, addresses, strict=True))
    )


def write_configs(
    root: Path, charter: Charter, listens: Mapping[str, str] | None = None
) -> list[PeerFolder]:
    listens, text = listens or {}, charter_as_toml(charter)
    return [
        write_config(
            root / m.name, charter, text, m.name, listen_for(m.address, listens.get(m.name))
        )
        for m in charter.members
    ]


def charter_as_toml(charter: Charter) -> str:
    values = charter.model_dump(exclude_defaults=True, exclude_none=True)
    return tomli_w.dumps(values | {"settings": charter.settings.model_dump(exclude_none=True)})


def write_config(path: Path, charter: Charter, text: str, name: str, listen: str) -> PeerFolder:
    """`text` is the charter in TOML, which takes long to make for a large graph."""
    own = tomli_w.dumps({"format": files.FOLDER_FORMAT, "name": name, "listen": listen})
    write_durably(path / files.CONFIG_FILE, (own + text).encode())
    return PeerFolder(path, PeerConfig.model_construct(name=name, listen=listen, **charter.fields))
