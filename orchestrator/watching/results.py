"""A finished run of a live network, written down as `run` writes its own."""

import asyncio
import copy
import json
from collections.abc import Callable
from pathlib import Path

from orchestrator import run_folder as files
from orchestrator.operating.fetching import fetch_model
from orchestrator.operating.runs import is_over
from orchestrator.watching.follower import Follower
from peer.disk import write_durably
from peer.errors import RunError
from peer.protocol.status import Status

_AS_IN_THE_STATUS = (
    *("metrics", "schema", "visits", "unseen"),
    *("reroutes", "takeovers", "troubles", "model_sha256"),
)


_POLL_S, _RECORDS_LAG_S, _RETRY_S = 0.25, 3.0, 10.0


class Keeper:
    def __init__(self, follower: Follower, out: Path, say: Callable[[str], None]) -> None:
        self._follower, self._out, self._say = follower, out, say
        self._kept: dict[str, str | None] = {}  # each run's model_sha256
        self._bygone: list[Follower] = []  # as it stood when the next run came
        follower.on_run_over = lambda: self._bygone.append(copy.copy(follower))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            status = (watched := self._follower).status
            if self._bygone:
                watched = self._bygone.pop(0)
            elif not (status and is_over(status) and self._is_new(watched)):
                continue
            elif len(watched.of_kind("visit")) < sum(status["visits"].values()):
                await asyncio.sleep(_RECORDS_LAG_S)
            if self._is_new(watched) and not (self._bygone and watched is self._follower):
                await self._keep(copy.copy(watched))

    def _is_new(self, watched: Follower) -> bool:
        status, charter = watched.status, watched.folder.config
        is_its = status and status["run"] == charter.run_number
        return bool(status and is_its and self._kept.get(charter.run, "") != status["model_sha256"])

    async def _keep(self, watched: Follower) -> None:
        assert watched.status is not None
        charter, sha256 = watched.folder.config, watched.status["model_sha256"]
        number = charter.run_number
        folder = self._out if number == 1 else self._out / f"run-{number}"
        if _stored(folder).get("run", charter.run) != charter.run:  # never another run's
            folder = self._out / f"run-{number}-{charter.run}"
        try:
            if _stored(folder).get("model_sha256", "") != sha256:
                about, model = await fetch_model(self._follower.folder, number)
                folder.mkdir(parents=True, exist_ok=True)
                write_durably(folder / files.MODEL_FILE, model)
                _write_figures(watched, watched.status, folder)
                self._say(f"Wrote {about} to {folder}.")
            self._kept[charter.run] = sha256
        except (RunError, OSError) as error:
            self._say(f"The model of run {number} is not saved: {error}")
            await asyncio.sleep(_RETRY_S)


def _write_figures(follower: Follower, status: Status, folder: Path) -> None:
    """No result where the next run came before this one was seen to end."""
    charter = follower.folder.config
    records, updates = follower.of_kind("visit", "evaluation"), status["updates"]
    counts = {"updates": updates, "hops": status["hops"], "bytes_sent": status["bytes_sent"]}
    seconds = max((record["seconds"] for record in records), default=None)
    overall = status["metrics"]["overall"]
    figures = {f"test_{name}": mean for name, mean in overall.items() if name != "samples"}
    if figures:
        records.append({"kind": "evaluation", "seconds": seconds, **counts, **figures})
    last = next(
        (each for each in reversed(records) if each["hops"] and "models_sent" in each), None
    )
    models_per_hop = last["models_sent"] / last["hops"] if last else 1
    result = {
        "format": files.RUN_FORMAT,
        "command": "serve",
        "run": charter.run,
        "algorithm": charter.settings.algorithm,
        **counts,
        "seconds": seconds,
        **{"test_accuracy": None, "test_loss": None} | figures,
        "final_bytes_sent": sum(each["size_bytes"] for each in follower.of_kind("final_sent")),
        "relative_communication": status["hops"] * models_per_hop / max(1, updates),
        **{key: dict(status)[key] for key in _AS_IN_THE_STATUS},
        "settings": charter.settings.model_dump(mode="json"),
        "edges": [[member.name, other] for member in charter.members for other in member.sends_to],
        "versions": files.versions(),
    }
    write_durably(folder / files.METRICS_FILE, files.as_lines(records))
    if status["state"] == "finished":
        write_durably(folder / files.RESULT_FILE, json.dumps(result, indent=2).encode() + b"\n")


def _stored(folder: Path) -> dict[str, object]:
    """A model without a result of ours belongs to no run that could be ours."""
    try:
        return {"run": None} | dict(json.loads((folder / files.RESULT_FILE).read_bytes()))
    except OSError, ValueError, TypeError:
        is_taken = (folder / files.MODEL_FILE).exists() or (folder / files.RESULT_FILE).exists()
        return {"run": None} if is_taken else {}
