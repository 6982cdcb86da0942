"""The set-up service: fetches the data, and fills each member's volume, once."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.compose.containers import (
    FLAGS_VARIABLE,
    OPERATOR_DIR,
    PEER_PORT,
    USER_ID,
    service_names,
)
from orchestrator.provisioning import init_network
from orchestrator.task_files import task_files
from orchestrator.topology import build_graph
from peer.disk import FolderDisk, replace_durably
from peer.errors import UserError
from peer.folder import OPERATOR
from peer.settings import BUILT_IN_TASKS, BUILT_IN_TOPOLOGIES, Settings, parse_settings

# In the operator's volume. Volumes are overwritten only while the first is there.
_UNFINISHED, _RECORD = ".set-up-unfinished", ".set-up.json"
_START_OVER = "`docker compose down -v` deletes the volumes, with their keys and models"


def hand_over(folders: Iterable[Path]) -> None:
    """Docker makes volumes and missing folders as root. This is all that root is needed for."""
    if os.getuid() != 0:
        return
    for folder in folders:
        os.chown(folder, USER_ID, USER_ID)
    os.setgroups([])
    os.setgid(USER_ID)
    os.setuid(USER_ID)


def set_up(volumes_dir: Path, settings: Settings) -> bool:
    """Whether there was anything to do."""
    if settings.task not in BUILT_IN_TASKS and settings.data is None:  # as in `rwpeer run`
        settings = settings.model_copy(update={"data": str(Path(settings.task).parent)})
    services = service_names(build_graph(settings).names)
    volumes = {name: volumes_dir / own for name, own in (services | {OPERATOR: OPERATOR}).items()}
    if odd := set(volumes.values()) ^ (present := set(volumes_dir.iterdir())):
        raise UserError(
            f"The graph has {len(services)} peers and the Compose file {len(present) - 1}, and "
            f"only one of them has {min(odd).name}. {FLAGS_VARIABLE} cannot change who the peers "
            "are: write another file with `rwpeer compose`."
        )
    record = {"settings": settings.model_dump(exclude_unset=True), "files": _digests(settings)}
    notes = FolderDisk(volumes[OPERATOR])
    empty = [volume.name for volume in volumes.values() if not any(volume.iterdir())]
    if _UNFINISHED not in notes.names() and len(empty) < len(volumes):
        if recorded := notes.read(_RECORD):
            _refuse_changes(json.loads(recorded), record)
        if empty or not recorded:
            raise UserError(
                f"The volume of {min(empty, default=OPERATOR)} has lost its files, and the others "
                f"hold a network. {_START_OVER}; `up` then makes a new one."
            )
        return False

    hosts = {name: f"{service}:{PEER_PORT}" for name, service in services.items()}
    with TemporaryDirectory() as scratch:
        init_network(Path(scratch), settings, hosts, 0)
        _fetch(settings)
        notes.write(_UNFINISHED, [])
        notes.sync_folder()
        for name, volume in volumes.items():
            _replace_content(volume, Path(scratch, name))
    replace_durably(notes, _RECORD, [json.dumps(record).encode()])
    notes.remove(_UNFINISHED)
    notes.sync_folder()
    return True


def _digests(settings: Settings) -> dict[str, str]:
    """Of the files whose content goes into the volumes."""
    edge_lists = [] if settings.topology in BUILT_IN_TOPOLOGIES else [Path(settings.topology)]
    files = [*task_files(settings.task), *task_files(settings.algorithm), *edge_lists]
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def _refuse_changes(old: dict[str, Any], new: dict[str, Any]) -> None:
    # Parsed anew, so that a default which changes with rwpeer's version is no difference.
    was, now = (parse_settings(record["settings"]).model_dump() for record in (old, new))
    changes = [f"{key} = {was[key]!r}, not {now[key]!r}" for key in was if was[key] != now[key]]
    edited = [file for file, digest in new["files"].items() if old["files"].get(file) != digest]
    if changes := changes or [f"another {Path(file).name}" for file in edited]:
        raise UserError(
            f"The volumes were set up with {'; '.join(changes)}. To go on, give the same "
            f"{FLAGS_VARIABLE} and files as then. `docker compose exec {OPERATOR} rwpeer start "
            f"{OPERATOR_DIR} SETTINGS` then starts another run on that network. Or {_START_OVER}."
        )


def _fetch(settings: Settings) -> None:
    """Loads what a peer will, so that it is downloaded once, and a mistake is reported once."""
    from peer.tasks.task import Task

    task = Task(settings)
    if survey := task.surveyed:
        task = task.bound(survey.schema(survey.pool([survey.describe()])))
    task.dataset("train_data")
    if task.has_test_data:
        task.dataset("test_data")
    task.model()


def _replace_content(volume: Path, folder: Path) -> None:
    for path in set(volume.iterdir()) - {volume / _UNFINISHED}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(folder, volume, dirs_exist_ok=True)
    for path in (*volume.rglob("*"), volume):
        FolderDisk(path.parent).sync(path.name)
