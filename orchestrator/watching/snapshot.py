"""All that the dashboard's page shows, as one object."""

import statistics
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.plot import positions
from orchestrator.watching.follower import Follower
from peer.history import Record
from peer.protocol.graph import Graph

_MAX_POINTS = 300
_MAX_EDGES = 3000  # more would be a grey disc
_TRAIL_HOPS = 5


def snapshot(follower: Follower) -> dict[str, Any]:
    charter, status = follower.folder.config, follower.status
    visits, arrivals = follower.of_kind("visit"), follower.of_kind("arrival")[-_TRAIL_HOPS - 1 :]
    trail = [record["peer"] for record in arrivals]
    updates = max([record["updates"] for record in visits[-1:]], default=0)
    holder = None
    if status and status["run"] == charter.run_number:
        updates = (
            status["updates"] if status["state"] == "finished" else max(updates, status["updates"])
        )
        # The peers' own records are fresher than what heartbeats have brought to the one asked.
        is_fresh = arrivals and arrivals[-1]["updates"] >= status["updates"]
        is_fresh = is_fresh and trail[-1] in status["up"]
        holder = status["holder"] and (trail[-1] if is_fresh else status["holder"])
    else:
        status = None
    counted = dict(status["visits"]) if status else {}
    if status and status["state"] != "finished":
        for name, count in Counter(record["peer"] for record in visits).items():
            counted[name] = max(count, counted.get(name, 0))
    evaluations = follower.of_kind("evaluation")
    if status and (final := status["metrics"]["overall"])["samples"]:
        evaluations.append({"updates": updates} | {f"test_{key}": final[key] for key in final})
    tested = "accuracy" if any("test_accuracy" in each for each in evaluations) else "loss"
    return {
        "run": charter.run_number,
        "task": Path(charter.settings.task).name,
        "algorithm": charter.settings.algorithm,
        "total_updates": charter.settings.updates,
        "updates": updates,
        "bytes_sent": max([status["bytes_sent"] if status else 0, *_last(visits, "bytes_sent")]),
        "hops": max([status["hops"] if status else 0, *_last(visits, "hops")]),
        "status": status,
        "silence": follower.silence,
        "holder": holder,
        "trail": trail if holder else [],
        "visits": counted,
        "graph": _drawing(charter.graph, charter.settings.topology),
        "tested": tested,
        "curves": {
            "loss": _curve(visits, "train_loss"),
            "test": _curve(evaluations, f"test_{tested}"),
            "sent": _curve(visits, "bytes_sent"),
        },
    }


def _last(records: Sequence[Record], key: str) -> list[int]:
    return [record[key] for record in records[-1:]]


def _curve(records: Sequence[Record], key: str) -> list[list[float]]:
    """Means over as many successive records as it takes to stay small."""
    points = [(record["updates"], record[key]) for record in records if record.get(key) is not None]
    size = len(points) // _MAX_POINTS + 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [[statistics.fmean(axis) for axis in zip(*group, strict=True)] for group in groups]


@lru_cache(maxsize=1)
def _drawing(graph: Graph, topology: str) -> dict[str, Any]:
    names, places = graph.names, positions(graph, topology)
    edges = [
        [names[one], names[other]]
        for one in sorted(graph.members)
        for other in sorted(graph.neighbours[one])
        if one < other
    ]
    return {
        "peers": [{"name": names[peer], "x": x, "y": y} for peer, (x, y) in places.items()],
        "edges": edges if len(edges) <= _MAX_EDGES else [],
    }
