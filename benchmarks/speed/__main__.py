"""Measures the rows, and writes them into docs/benchmarks.md."""

import json
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer

from benchmarks.speed import hops, overheads, to_accuracy, updates
from benchmarks.speed.rows import Row
from orchestrator.run_folder import versions
from peer.learning.hardware import has_bfloat16

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
RESULTS_FILE = Path(__file__).with_name("results.json")
_TABLES = re.compile(r"(?<=<!-- speed -->\n).*(?=<!-- /speed -->)", re.DOTALL)
_HEAD = "| What | rwpeer | Beside | | Result |\n|---|---|---|---|---|"


def main(
    cifar: Annotated[Path, typer.Argument(help="Holds cifar10/.")],
    only: Annotated[str, typer.Option(help="A regular expression for groups.")] = "",
    work: Annotated[Path, typer.Option(help="Where Flower is installed.")] = Path("runs/speed"),
) -> None:
    """Needs the machine to itself. A group that is not measured keeps its last rows."""
    groups: dict[str, Callable[[], Iterable[Row]]] = {
        "bfloat16": partial(updates.resnet, cifar, "cpu", "auto"),
        "float32": partial(updates.resnet, cifar, "cpu", "float32"),
        "other-models": partial(updates.other_models, "cpu"),
        "hops": hops.rows,
        "accuracy": partial(to_accuracy.rows, cifar, work),
        "start-up": overheads.start_up,
        "memory": partial(overheads.idle_memory, cifar),
        "peers": overheads.many_peers,
        "gpu": lambda: [*updates.resnet(cifar, "cuda", "auto"), *updates.other_models("cuda")],
    }
    can_run = {"bfloat16": has_bfloat16(torch.device("cpu")), "gpu": torch.cuda.is_available()}
    results = json.loads(RESULTS_FILE.read_text())
    for name, measure in groups.items():
        if re.search(only, name) and can_run.get(name, True):
            with patch.dict(os.environ, {} if name == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}):
                rows = list(measure())
            print(*map(_line, rows), sep="\n", flush=True)
            results[name] = {"machine": _machine(with_gpu=name == "gpu"), "rows": rows}
            RESULTS_FILE.write_text(json.dumps(results, indent=1) + "\n")
            _write_page([results[each] for each in groups if each in results])


def _write_page(groups: list[dict[str, Any]]) -> None:
    tables: dict[str, list[str]] = {}
    for group in groups:
        tables.setdefault(group["machine"], [_HEAD]).extend(map(_line, group["rows"]))
    text = "\n".join(f"{machine}\n\n{'\n'.join(lines)}\n" for machine, lines in tables.items())
    PAGE.write_text(_TABLES.sub(lambda _: text, PAGE.read_text()))


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _machine(with_gpu: bool) -> str:
    cores = f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}"
    bfloat16 = "with bfloat16" if has_bfloat16(torch.device("cpu")) else "without bfloat16"
    extra = f"and an {torch.cuda.get_device_name()}" if with_gpu else bfloat16
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"{cores} {extra}; {software}."


if __name__ == "__main__":
    typer.run(main)
