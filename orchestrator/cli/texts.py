"""What the commands print for people."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from peer.catalog import models_of, unused_keys
from peer.protocol.graph import Graph
from peer.protocol.status import Metrics, Status, all_have_tested
from peer.settings import BUILT_IN_TASKS, SURVEYED_TASKS, Settings
from peer.tasks.names import listed

_PEERS_SHOWN = 30


def summary(result: dict[str, Any], model_file: Path) -> str:
    moves = f"messages in {result['rounds']:,} rounds" if "rounds" in result else "hops"
    lines = [
        f"Finished {result['updates']:,} updates on {len(result['visits'])} peers in "
        f"{result['seconds']:.1f} s: {result['hops']:,} {moves}, "
        f"{decimal(result['bytes_sent'])} sent."
    ]
    lines += _schema_lines(result["schema"])
    tested = {key[5:]: value for key, value in result.items() if key.startswith("test_")}
    if figures := _figures(tested):
        lines.append(f"Test {figures}.")
    lines += _peer_lines(result["metrics"])
    if result["reroutes"] or result["takeovers"] or result["lost_updates"]:
        lines.append(
            f"Reroutes: {result['reroutes']}, takeovers: {result['takeovers']}, "
            f"lost updates: {result['lost_updates']}."
        )
    lines += _warnings(result["unseen"], result["troubles"])
    lines.append(f"The model is in {model_file}, beside result.json and metrics.jsonl.")
    if (task := result["settings"]["task"]) in SURVEYED_TASKS:
        new = "NEW.csv" if task == "table" else "FOLDER"
        return (
            "\n".join(lines)
            + f" To use it:\n\n    rwpeer predict {shlex.quote(str(model_file))} {new}"
        )
    choice = repr(result["settings"]["model"]) if models_of(task) else ""
    origin = (
        f"from peer.tasks.{task.replace('-', '_')} import model"
        if task in BUILT_IN_TASKS
        else f"import runpy, sys\n    sys.path.append({str(Path(task).parent)!r})\n"
        f"    model = runpy.run_path({task!r})['model']"
    )
    module, load = (
        ("peer.export", "load_state")
        if result["has_objects"]
        else ("safetensors.torch", "load_file")
    )
    return "\n".join(lines) + (
        f" To load it:\n\n    from {module} import {load}\n    {origin}\n"
        f"    net = model({choice}).eval()\n"
        f"    net.load_state_dict({load}({str(model_file)!r}))"
    )


def _figures(means: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"accuracy {mean:.2%}" if name == "accuracy" else f"{name} {mean:#.4g}"
        for name, mean in means.items()
        if mean is not None and name != "samples"
    )


def _peer_lines(metrics: Metrics) -> list[str]:
    peers = metrics["peers"] if len(metrics["peers"]) <= _PEERS_SHOWN else {}
    return [f"  {name}: {_tested(means)}" for name, means in peers.items()]


def _tested(means: Mapping[str, float]) -> str:
    samples = means["samples"]
    return f"{_figures(means)}, on {samples:,} samples" if samples else "nothing to test on"


def _schema_lines(schema: dict[str, Any] | None) -> list[str]:
    if not schema:
        return []
    classes = schema["classes"]
    what = f"{len(classes)} classes ({listed(classes)})" if classes else "a number"
    if schema.get("task") != "table":
        return [f"It tells apart {what}."]
    counts = f"{len(schema['numeric'])} numeric and {len(schema['categorical'])} categorical"
    lines = [f"It predicts {schema['label']['name']!r} as {what}, from {counts} columns."]
    return lines + [f"  {name!r} is left out: {why}." for name, why in schema["left_out"].items()]


def changes(before: Settings, after: Settings) -> str:
    old, new = before.model_dump(), after.model_dump()
    unused = unused_keys(new)
    changed = [f"{key} = {new[key]}" for key in new if new[key] != old[key] and key not in unused]
    return f", with {', '.join(changed)}" if changed else ", with the same settings"


def _warnings(unseen: list[str], troubles: dict[str, str]) -> list[str]:
    lines = [f"The model has not seen the data of {', '.join(unseen)}."] if unseen else []
    return lines + [f"Trouble at {name}: {trouble}" for name, trouble in troubles.items()]


def status_text(status: Status) -> str:
    lines = [f"{status['state']}, at {status['updates']:,} of {status['total_updates']:,} updates"]
    if status["run"] > 1:
        lines[0] += f" of run {status['run']}"
    if status["reason"]:
        lines.append(f"Why: {status['reason']}")
    if status["holder"]:
        here = " (training now)" if status["training"] else ""
        lines.append(f"The model is at {status['holder']}{here}.")
    if status["up"]:
        lines.append(f"Up: {', '.join(status['up'])}")
    if status["down"]:
        lines.append(f"Down or out of reach: {', '.join(status['down'])}")
    lines += _schema_lines(status["schema"])
    if (metrics := status["metrics"])["overall"]["samples"]:
        so_far = "" if all_have_tested(status) else ", so far"
        lines += [f"Test {_tested(metrics['overall'])}{so_far}.", *_peer_lines(metrics)]
    finished = status["state"] == "finished"
    if finished:
        lines.append("Visits: " + ", ".join(f"{name} {n}" for name, n in status["visits"].items()))
        lines.append(f"model_sha256: {status['model_sha256']}")
    return "\n".join(lines + _warnings(status["unseen"] if finished else [], status["troubles"]))


def topology_text(graph: Graph, stationary: list[float], second_eigenvalue: float) -> str:
    width = max(map(len, ("peer", *graph.names)))
    lines = [f"{'peer':{width}}  share   its row of the transition matrix"]
    for name, share, row in zip(graph.names, stationary, graph.rows, strict=True):
        hops = ", ".join(f"{graph.names[other]} {p:.3g}" for other, p in sorted(row.items()))
        lines.append(f"{name:{width}}  {share:.4f}  {hops}")
    periodic = " (periodic: the walk alternates between two sets)" if second_eigenvalue == 1 else ""
    return "\n".join([*lines, f"λ = {second_eigenvalue:.6g}{periodic}"])
