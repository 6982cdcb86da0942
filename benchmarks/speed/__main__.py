"""Measures the rows, and writes them into docs/benchmarks.md."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.speed import hops, overheads, to_accuracy, updates
from benchmarks.speed.rows import Row
from orchestrator.run_folder import versions

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def main(
    cifar: Annotated[Path, typer.Argument(help="Holds cifar10/.")],
    only: Annotated[str, typer.Option(help="A regular expression for groups. Only prints.")] = "",
    gpu: Annotated[bool, typer.Option(help="The GPU's table, in place of the CPU's.")] = False,
    work: Annotated[Path, typer.Option(help="Where Flower is installed.")] = Path("runs/speed"),
) -> None:
    """Needs the machine to itself."""
    groups: dict[str, Callable[[], Iterable[Row]]] = {
        "updates": lambda: updates.rows(cifar, "cpu"),
        "hops": hops.rows,
        "accuracy": lambda: to_accuracy.rows(cifar, work),
        "start-up": overheads.start_up,
        "memory": lambda: overheads.idle_memory(cifar),
        "peers": overheads.many_peers,
    }
    if gpu:
        groups = {"updates": lambda: updates.rows(cifar, "cuda")}
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    lines = [_machine(), "", "| What | rwpeer | Beside | | Result |", "|---|---|---|---|---|"]
    for name, measure in groups.items():
        for row in measure() if re.search(only, name) else ():
            lines.append(f"| {' | '.join(row)} |")
            print(lines[-1], flush=True)
    if not only:
        mark = "gpu" if gpu else "speed"
        table = re.compile(rf"(?<=<!-- {mark} -->\n).*(?=<!-- /{mark} -->)", re.DOTALL)
        PAGE.write_text(table.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text()))


def _machine() -> str:
    cpu = torch.cpu.get_capabilities()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    software = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"{os.cpu_count()} cores of {cpu['cpu_name']}, {gpu}; {software}."


if __name__ == "__main__":
    typer.run(main)
