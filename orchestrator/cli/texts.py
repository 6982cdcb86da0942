"""What the commands print for people."""

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from peer.protocol.graph import Graph
from peer.protocol.status import Status
from peer.settings import BUILT_IN_TASKS


def summary(result: dict[str, Any], model_file: Path) -> str:
    lines = [
        f"Finished {result['updates']:,} updates on {len(result['visits'])} peers in "
        f"{result['seconds']:.1f} s: {result['hops']:,} hops, {decimal(result['bytes_sent'])} sent."
    ]
    figures = [
        f"accuracy {value:.2%}" if key == "test_accuracy" else f"{key[5:]} {value:.4f}"
        for key, value in result.items()
        if key.startswith("test_") and value is not None
    ]
    if figures:
        lines.append(f"Test {', '.join(figures)}.")
    if result["reroutes"] or result["takeovers"] or result["lost_updates"]:
        lines.append(
            f"Reroutes: {result['reroutes']}, takeovers: {result['takeovers']}, "
            f"lost updates: {result['lost_updates']}."
        )
    lines += _warnings(result["unseen"], result["troubles"])
    task = result["settings"]["task"]
    origin = (
        f"from peer.tasks.{task.replace('-', '_')} import model"
        if task in BUILT_IN_TASKS
        else f"import runpy, sys\n    sys.path.append({str(Path(task).parent)!r})\n"
        f"    model = runpy.run_path({task!r})['model']"
    )
    return "\n".join(
        [
            *lines,
            f"The model is in {model_file}, beside result.json and metrics.jsonl. To load it:\n",
            "    from safetensors.torch import load_file",
            f"    {origin}",
            "    net = model().eval()",
            f"    net.load_state_dict(load_file({str(model_file)!r}))",
        ]
    )


def _warnings(unseen: list[str], troubles: dict[str, str]) -> list[str]:
    lines = [f"The model has not seen the data of {', '.join(unseen)}."] if unseen else []
    return lines + [f"Trouble at {name}: {trouble}" for name, trouble in troubles.items()]


def status_text(status: Status) -> str:
    lines = [f"{status['state']}, at {status['updates']:,} of {status['total_updates']:,} updates"]
    if status["reason"]:
        lines.append(f"Why: {status['reason']}")
    if status["holder"]:
        here = " (training now)" if status["training"] else ""
        lines.append(f"The model is at {status['holder']}{here}.")
    lines.append(f"Up: {', '.join(status['up'])}")
    if status["down"]:
        lines.append(f"Down or out of reach: {', '.join(status['down'])}")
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
