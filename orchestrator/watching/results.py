"""A finished run of a live network, written down as `run` writes its own."""

import json
from pathlib import Path

from orchestrator import run_folder as files
from orchestrator.operating.fetching import fetch_model
from orchestrator.watching.follower import Follower
from peer.disk import write_durably
from peer.protocol.status import Status

_AS_IN_THE_STATUS = (
    *("metrics", "schema", "visits", "unseen"),
    *("reroutes", "takeovers", "troubles", "model_sha256"),
)


async def write_results(follower: Follower, status: Status, out: Path) -> Path:
    """Returns the folder that has them. Another run's are never overwritten."""
    charter = follower.folder.config
    number = charter.run_number
    folder = out if number == 1 else out / f"run-{number}"
    if _stored(folder).get("run", charter.run) != charter.run:
        folder = out / f"run-{number}-{charter.run}"
    if _stored(folder).get("model_sha256") == status["model_sha256"]:
        return folder
    _, model = await fetch_model(follower.folder, number, status["peer"])
    records, updates = follower.of_kind("visit", "evaluation"), status["updates"]
    counts = {"updates": updates, "hops": status["hops"], "bytes_sent": status["bytes_sent"]}
    seconds = max((record["seconds"] for record in records), default=None)
    overall = status["metrics"]["overall"]
    figures = {f"test_{name}": mean for name, mean in overall.items() if name != "samples"}
    if figures:
        records.append({"kind": "evaluation", "seconds": seconds, **counts, **figures})
    result = {
        "format": files.RUN_FORMAT,
        "command": "serve",
        "run": charter.run,
        "algorithm": charter.settings.algorithm,
        **counts,
        "seconds": seconds,
        **{"test_accuracy": None, "test_loss": None} | figures,
        "final_bytes_sent": sum(each["size_bytes"] for each in follower.of_kind("final_sent")),
        "relative_communication": status["hops"] / max(1, updates),
        **{key: dict(status)[key] for key in _AS_IN_THE_STATUS},
        "settings": charter.settings.model_dump(mode="json"),
        "versions": files.versions(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_durably(folder / files.MODEL_FILE, model)
    write_durably(folder / files.METRICS_FILE, files.as_lines(records))
    write_durably(folder / files.RESULT_FILE, json.dumps(result, indent=2).encode() + b"\n")
    return folder


def _stored(folder: Path) -> dict[str, object]:
    """A model without a result of ours belongs to no run that could be ours."""
    try:
        return {"run": None} | dict(json.loads((folder / files.RESULT_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        is_taken = (folder / files.MODEL_FILE).exists() or (folder / files.RESULT_FILE).exists()
        return {"run": None} if is_taken else {}
