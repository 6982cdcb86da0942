"""Measures the cases of method_cases.py, and prints and draws what has been measured."""

import json
import multiprocessing
import os
import re
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer

from benchmarks.method_cases import CASES, Case
from orchestrator.run_folder import METRICS_FILE, Plan, RunFolder
from peer.catalog import PAPERS, TUNED
from peer.settings import parse_settings

Run = dict[str, Any]
RUNS_FILE = Path(__file__).parent / "method.jsonl"
PICTURE_FILE = Path(__file__).parents[1] / "docs" / "accuracy-against-bytes.png"
_KEPT = ("test_accuracy", "test_loss", "hops", "bytes_sent", "seconds")
_DRAWN = {
    PAPERS: f"{PAPERS}, 4,000 updates",
    "600 updates": f"{TUNED}, 600",
    "4,000 updates": f"{TUNED}, 4,000",
    "20,000 updates": f"{TUNED}, 20,000",
}

app = typer.Typer()
RunsFile = Annotated[Path, typer.Option(help="One line for each finished run.")]


@app.command()
def measure(
    pattern: Annotated[str, typer.Argument(help="A regular expression for TABLE/CASE/SEED.")] = "",
    cifar: Annotated[Path | None, typer.Option(help="Holds cifar10/ and cifar100/.")] = None,
    work: Annotated[Path, typer.Option(help="For unfinished runs.")] = Path("runs/method"),
    jobs: int = os.cpu_count() or 1,
    runs_file: RunsFile = RUNS_FILE,
) -> None:
    """Adds the runs that the file lacks, on one core each. Interrupted ones resume."""
    wanted = [
        (index, seed)
        for index, case in enumerate(CASES)
        for seed in range(case.seeds)
        if re.search(pattern, f"{case.table}/{case.name}/{seed}")
        if seed not in [run["seed"] for run in _runs_of(case, runs_file)]
    ]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
        runs = [pool.submit(_simulate, *each, cifar, work) for each in wanted]
        # Raising at once would lose the results of the others.
        for run in (done.result() for done in as_completed(runs) if not done.exception()):
            with runs_file.open("a") as file:
                file.write(json.dumps(run) + "\n")
            print({key: value for key, value in run.items() if key != "curve"}, flush=True)
    for done in runs:
        done.result()


@app.command()
def report(runs_file: RunsFile = RUNS_FILE, picture: Path = PICTURE_FILE) -> None:
    """Means over the seeds, with the least and the greatest."""
    for table in dict.fromkeys(case.table for case in CASES if _runs_of(case, runs_file)):
        print(f"\n| {table} | Seeds | Accuracy, % | Loss | Sent, MB |\n|---|---|---|---|---|")
        for case in CASES:
            if case.table == table and (runs := _runs_of(case, runs_file)):
                loss = statistics.mean(run["test_loss"] for run in runs)
                sent_mb = statistics.mean(run["bytes_sent"] for run in runs) / 1e6
                cells = [case.name, len(runs), _accuracy(runs), f"{loss:.3f}", f"{sent_mb:.1f}"]
                print("|", " | ".join(map(str, cells)), "|")
    _draw(runs_file, picture)


def _runs_of(case: Case, runs_file: Path) -> list[Run]:
    runs = map(json.loads, runs_file.read_text().splitlines()) if runs_file.exists() else ()
    return [run for run in runs if (run["table"], run["case"]) == (case.table, case.name)]


def _simulate(index: int, seed: int, cifar: Path | None, work: Path) -> Run:
    from orchestrator.experiment import Experiment
    from orchestrator.simulation import simulate

    case = CASES[index]
    drawn = case.table == "cifar10" and case.name in _DRAWN
    values: dict[str, Any] = {"peers": 20, "threads": 1, "seed": seed}
    values["evaluations"] = 10 if drawn else 1
    if cifar and re.search("cifar|resnet", task := Path(case.settings["task"]).stem):
        values["data"] = str(cifar / ("cifar100" if task == "cifar100" else "cifar10"))
    plan = Plan.make("simulate", parse_settings(values | case.settings))
    out = work / f"{case.table}-{case.name}-{seed}"
    with ExitStack() as patches:
        for target, replacement in case.patches:
            patches.enter_context(patch(target, replacement))
        experiment = Experiment(RunFolder(out, plan), lambda tally: None)
        result = experiment.conduct(simulate)
    records = map(json.loads, (out / METRICS_FILE).read_text().splitlines())
    shutil.rmtree(out)
    run = {"table": case.table, "case": case.name, "seed": seed} | {k: result[k] for k in _KEPT}
    if drawn:
        run["curve"] = [
            (r["bytes_sent"], r["test_accuracy"]) for r in records if r["kind"] == "evaluation"
        ]
    return run


def _accuracy(runs: list[Run]) -> str:
    if not (each := [100 * run["test_accuracy"] for run in runs if run["test_accuracy"]]):
        return ""
    spread = f" ({min(each):.1f} to {max(each):.1f})" if len(each) > 1 else ""
    return f"{statistics.mean(each):.1f}{spread}"


def _draw(runs_file: Path, picture: Path) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for case in CASES:
        runs = _runs_of(case, runs_file)
        if runs and case.table == "cifar10" and case.name in _DRAWN:
            sent_mb, accuracies = (np.array([run["curve"] for run in runs]) * (1e-6, 100)).T
            x, y = sent_mb.mean(1), accuracies.mean(1)
            (line,) = axes.plot(x, y, marker="o", markevery=[-1], label=_DRAWN[case.name])
            axes.fill_between(
                x, accuracies.min(1), accuracies.max(1), fc=line.get_color(), alpha=0.2
            )
            end = f"{y[-1]:.1f}%, {x[-1]:.3g} MB"
            axes.annotate(end, (x[-1], y[-1]), (0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Sent, MB", ylabel="Test accuracy, %", ylim=(20, 100))
    axes.set(title="ResNet-20 on CIFAR-10, a ring of 20")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    app()
