"""The output folder of `run` and `simulate`. docs/files.md lists what it holds."""

import hashlib
import json
import platform
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.outages import Outages
from orchestrator.provisioning import new_run_id, refuse_rounds
from orchestrator.task_files import task_files
from orchestrator.topology import build_graph
from peer.disk import write_durably
from peer.errors import UserError
from peer.protocol.graph import Graph
from peer.serve import LOCK_FILE, lock_folder
from peer.settings import BUILT_IN_TOPOLOGIES, CODE_SETTINGS, Settings

RUN_FORMAT = 1
RUN_FILE, RESULT_FILE, METRICS_FILE = "run.json", "result.json", "metrics.jsonl"
MODEL_FILE, JOURNAL_FILE, PEERS_FOLDER = "model.safetensors", "journal.jsonl", "peers"
CHECKPOINT_FOLDER = "checkpoint"


@dataclass(frozen=True)
class Plan:
    """A run that has passed every check that needs no data."""

    command: str
    settings: Settings
    graph: Graph
    outages: Outages

    @classmethod
    def make(cls, command: str, settings: Settings) -> Plan:
        if command == "run":
            refuse_rounds(settings)
        graph = build_graph(settings)
        settings = settings.for_peers(len(graph)).model_copy(update={"peers": len(graph)})
        return cls(command, settings, graph, Outages(settings, graph.names))

    @cached_property
    def sources(self) -> dict[str, Any]:
        """What the settings only point to."""
        sources: dict[str, Any] = {}
        for key in CODE_SETTINGS:
            if files := task_files(getattr(self.settings, key)):
                code = b"".join(map(Path.read_bytes, files))
                sources[f"{key}_sha256"] = hashlib.sha256(code).hexdigest()
        if self.settings.topology not in BUILT_IN_TOPOLOGIES:
            names, successors = self.graph.names, self.graph.successors
            sources["edges"] = [
                [names[a], names[b]]
                for a, out in enumerate(successors)
                for b in sorted(out)
                if a < b
            ]
        return sources

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Two plans with the same identity are the same run."""
        return {"command": self.command} | self.settings.model_dump(mode="json") | self.sources

    @property
    def resumes(self) -> bool:
        """A virtual network's state is not kept."""
        return self.command == "run" or not self.outages

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()

    @property
    def default_folder(self) -> Path:
        return Path("runs") / f"{Path(self.settings.task).stem}-{self.digest[:6]}"


class RunFolder:
    def __init__(self, path: Path, plan: Plan) -> None:
        """Checks that the folder is free for this plan, and writes nothing."""
        self.path, self.plan, self._identity = path, plan, plan.identity
        self.run = self._stored_run() or new_run_id()
        self._is_new = False

    def result(self) -> dict[str, Any] | None:
        return read_result(self.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_folder(self.path):
            stored = self._stored_run()
            if self.result() is not None:
                raise UserError(f"Another command has just finished the run in {self.path}.")
            self.run, self._is_new = stored or self.run, stored is None
            if self._is_new:
                for name in (PEERS_FOLDER, CHECKPOINT_FOLDER):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                (self.path / JOURNAL_FILE).unlink(missing_ok=True)
            self.write(
                RUN_FILE, {"format": RUN_FORMAT, "run": self.run, "identity": self._identity}
            )
            yield

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_durably(self.path / name, json.dumps(content, indent=2).encode() + b"\n")

    def release(self) -> None:
        """Frees the folder of a new run that made no update. Its logs stay until it is reused."""
        if self._is_new:
            self.write(RUN_FILE, {"format": RUN_FORMAT, "run": None})

    def _stored_run(self) -> str | None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. --out takes a folder.")
        if not (self.path / RUN_FILE).exists():
            if holds_other_files(self.path, RUN_FILE):
                raise UserError(f"{self.path} holds other files. Give a new or empty --out folder.")
            return None
        stored = read_versioned(self.path / RUN_FILE, RUN_FORMAT)
        if stored.get("run", "") is None:
            return None
        there, here = stored["identity"], self._identity
        differences = [
            f"{key} is {there.get(key)!s:.60} there and {here.get(key)!s:.60} here"
            for key in here | there
            if there.get(key) != here.get(key)
        ]
        if differences:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                "Give another --out folder."
            )
        return str(stored["run"])


def holds_other_files(folder: Path, first_file: str) -> bool:
    """Than those that a claim leaves behind if it is cut short."""
    return any(not path.name.startswith((LOCK_FILE, f".{first_file}")) for path in folder.glob("*"))


def read_result(folder: Path) -> dict[str, Any] | None:
    file = folder / RESULT_FILE
    return read_versioned(file, RUN_FORMAT) if file.exists() else None


def read_versioned(path: Path, known_format: int) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = content["format"]
    except ValueError, TypeError, KeyError:
        raise UserError(f"{path} is damaged or not rwpeer's.") from None
    if found != known_format:
        raise UserError(
            f"{path} is in format {found}, and this rwpeer reads format {known_format}."
        )
    return content


def as_lines(records: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def versions() -> dict[str, str]:
    packages = ("rwpeer", "torch", "numpy", "networkx", "grpcio")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
