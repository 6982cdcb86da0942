"""Writes a network's Compose file, and the override that gives its peers a GPU."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from orchestrator.compose import containers
from orchestrator.compose.containers import CACHE_VOLUME, DASHBOARD_PORT, SET_UP_SERVICE
from orchestrator.compose.source import DOCKERFILE
from orchestrator.provisioning import refuse_unless_for_hosts
from orchestrator.run_files import load_settings
from orchestrator.topology import build_graph
from peer.errors import UserError
from peer.folder import OPERATOR
from peer.settings import CODE_SETTINGS, NAMES_OR_PATHS, Settings

Section = dict[str, Any]

_CPU_IMAGE, _CUDA_IMAGE, _CUDA_BUILD = "rwpeer:cpu", "rwpeer:cuda", "cu130"
_HEADER = "# Written by `rwpeer compose`, and explained in rwpeer's docs/compose.md.\n"
# A check starts an interpreter, so it is rare. Three in a row also outlast a slow start.
_HEALTH_TIMES = {"interval": "2m", "timeout": "30s", "retries": 3}
_ASK_DASHBOARD = (
    f"from http.client import HTTPConnection as C; c = C('127.0.0.1', {DASHBOARD_PORT}); "
    "c.request('GET', '/state.json'); exit(c.getresponse().status != 200)"
)


class _Merge(str):
    """YAML's `<<` key, which PyYAML would quote if it were a plain string."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Merge, lambda d, key: d.represent_scalar("tag:yaml.org,2002:merge", key))
_MERGE: str = _Merge("<<")


def write_compose_files(out: Path, given: Section, source: Path) -> None:
    """Only the given settings are written, so that the rest follow a task given at `up`."""
    if out.suffix.lower() not in (".yml", ".yaml") or out.is_dir():
        raise UserError(f"--out takes a .yml file, such as compose.yml, not {out}.")
    settings = load_settings(None, given)
    refuse_unless_for_hosts(settings)
    peers = list(containers.service_names(build_graph(settings).names).values())
    folder = out.parent.resolve()
    paths, mounts = _inputs(settings, folder)
    values = settings.model_dump(mode="json", include=set(given)) | paths
    network = _network(_name(out), peers, values, mounts, _host_path(source, folder))
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in ((out, network), (gpu_file(out), _gpu_override(peers))):
        text = yaml.dump(
            content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100
        )
        file.write_text(_HEADER + text)


def gpu_file(out: Path) -> Path:
    return out.with_suffix(f".gpu{out.suffix}")


def results_folder(out: Path) -> Path:
    return out.parent / "results" / _name(out)


def _name(out: Path) -> str:
    """In the characters that Compose allows a project."""
    return "-".join(re.findall("[a-z0-9]+", out.stem.lower())) or "network"


def _inputs(settings: Settings, folder: Path) -> tuple[dict[str, str], dict[str, Section]]:
    """For each setting that names a file: its path in a container, and the mount behind it."""
    paths, mounts = {}, {}
    for key, names in NAMES_OR_PATHS.items():
        if (value := getattr(settings, key)) in (None, *names):
            continue
        if not (path := Path(value)).exists():
            raise UserError(f"`{key}` is missing: {path} does not exist.")
        inside = containers.INPUT_DIR / key / path.name
        # Code comes with its folder, for the modules and the data beside it.
        source, target = (path.parent, inside.parent) if key in CODE_SETTINGS else (path, inside)
        paths[key] = str(inside)
        mounts[key] = {
            "type": "bind",
            "source": _host_path(source, folder),
            "target": _literal(str(target)),
            "read_only": True,
            "bind": {"create_host_path": False},
        }
    return paths, mounts


def _host_path(path: Path, folder: Path) -> str:
    """Relative where it is near the file, and so likely to move with it."""
    near = path.is_relative_to(folder.parent if len(folder.parents) > 1 else folder)
    relative = os.path.relpath(path, folder)
    relative = relative if relative.startswith(".") else f"./{relative}"
    return _literal(relative if near else str(path))


def _literal(text: str) -> str:
    """Compose would take a `$` for the start of a variable."""
    return text.replace("$", "$$")


def _network(
    name: str, peers: Sequence[str], values: Section, mounts: dict[str, Section], context: str
) -> Section:
    cache = f"{CACHE_VOLUME}:{containers.CACHE_DIR}"
    results = f"./results/{name}:{containers.RESULTS_DIR}"
    peers_inputs = [mount for key, mount in mounts.items() if key not in ("topology", "algorithm")]
    container = {
        "image": _CPU_IMAGE,
        "pull_policy": "never",
        "init": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
    }
    member = {
        _MERGE: container,
        "restart": "unless-stopped",
        "stop_grace_period": "20s",  # a peer takes up to 10 s to hand on the model
        "depends_on": {SET_UP_SERVICE: {"condition": "service_completed_successfully"}},
    }
    peer = {
        _MERGE: member,
        "command": ["serve", str(containers.PEER_DIR)],
        "healthcheck": {"test": ["CMD", "rwpeer", "status", str(containers.PEER_DIR)]}
        | _HEALTH_TIMES,
    }
    set_up = {
        _MERGE: container,
        "build": {"context": context, "dockerfile": DOCKERFILE},
        "command": f"set-up ${{{containers.FLAGS_VARIABLE}:-}}",
        "environment": {
            containers.SETTINGS_VARIABLE: _literal(json.dumps(values, ensure_ascii=False))
        },
        "user": "0:0",
        "cap_add": ["CHOWN", "SETGID", "SETUID"],
        "volumes": [
            *(f"{owner}:{containers.VOLUMES_DIR / owner}" for owner in (OPERATOR, *peers)),
            cache,
            results,
            *mounts.values(),
        ],
    }
    operator = {
        _MERGE: member,
        "command": f"dashboard {containers.OPERATOR_DIR} --listen 0.0.0.0:{DASHBOARD_PORT} "
        f"--out {containers.RESULTS_DIR}",
        "ports": [f"127.0.0.1:${{RWPEER_PORT:-{DASHBOARD_PORT}}}:{DASHBOARD_PORT}"],
        "healthcheck": {"test": ["CMD", "python", "-c", _ASK_DASHBOARD]} | _HEALTH_TIMES,
        "volumes": [f"{OPERATOR}:{containers.OPERATOR_DIR}", results],
    }
    services = {SET_UP_SERVICE: set_up, OPERATOR: operator} | {
        own: {_MERGE: peer, "volumes": [f"{own}:{containers.PEER_DIR}", cache, *peers_inputs]}
        for own in peers
    }
    return {
        "name": f"rwpeer-{name}",
        "x-container": container,
        "x-member": member,
        "x-peer": peer,
        "services": services,
        "volumes": {volume: {} for volume in (CACHE_VOLUME, OPERATOR, *peers)},
    }


def _gpu_override(peers: Sequence[str]) -> Section:
    gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
    peer = {"image": _CUDA_IMAGE, "deploy": {"resources": {"reservations": {"devices": [gpus]}}}}
    return {
        "services": {
            SET_UP_SERVICE: {"image": _CUDA_IMAGE, "build": {"args": {"TORCH": _CUDA_BUILD}}},
            OPERATOR: {"image": _CUDA_IMAGE},
            **dict.fromkeys(peers, peer),
        }
    }
