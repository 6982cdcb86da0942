"""The commands for comparing methods. Each imports only what it needs."""

import shlex
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import Flags, say
from orchestrator.cli.settings_options import with_settings
from peer.errors import RunError, UserError, needing_extra

app = typer.Typer()
_TABLE_WIDTH = 10_000  # never squeezed


@app.command()
@with_settings
def sweep(
    flags: Flags,
    file: Annotated[Path, typer.Argument(metavar="SWEEP.toml", help="A flag overrides the file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the runs: runs/SWEEP if not given.")
    ] = None,
    reduced: Annotated[bool, typer.Option("--reduced", help="The file's reduced size.")] = False,
    seeds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Seeds 0 to N − 1.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=10_000, metavar="N", help="Cells at once: one a core.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Ray cluster: auto, HOST:PORT or ray://HOST:PORT."),
    ] = None,
    gpus_per_cell: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="On Ray: 1 if the cluster has GPUs."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the cells.")] = False,
) -> None:
    """Simulate a grid of settings, times seeds. The same command on the same folder resumes."""
    from orchestrator.cli.sweep_progress import sweep_progress
    from orchestrator.sweeps.cells import Runner
    from orchestrator.sweeps.grid import read_grid
    from orchestrator.sweeps.processes import run_in_processes
    from orchestrator.sweeps.sweep import Sweep

    if gpus_per_cell is not None and not ray:
        raise UserError("--gpus-per-cell needs --ray. Local cells take this host's GPUs in turn.")
    planned = Sweep(read_grid(file, flags, reduced, seeds))
    if dry_run:
        for cell, listed in (*planned.trials, *planned.jobs):
            print(f"{cell.updates:>9,} updates  {listed.about}")
        say(f"{len(planned.jobs)} cells, after {len(planned.trials)} for tuning.")
        return
    run: Runner = partial(run_in_processes, jobs=jobs)
    if ray:
        with needing_extra("ray", "--ray"):
            from orchestrator.sweeps.on_ray import run_on_ray
        run = partial(run_on_ray, jobs=jobs, address=ray, gpus=gpus_per_cell)
    out = out or Path("runs") / (file.stem + "-reduced" * reduced)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with sweep_progress() as watch:
            planned.conduct(out, run, watch)
    except KeyboardInterrupt:
        say("Stopped. The same command resumes.")
        raise typer.Exit(130) from None
    _sum_up(out)
    if planned.untuned:
        first = planned.untuned[0]
        raise RunError(
            f"{len(planned.untuned)} of the grid's points did not run, since all their trials "
            f"failed. The first is {first.about}: {first.error.splitlines()[0]}"
        )


def _sum_up(folder: Path) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from orchestrator.report.runs import find_runs
    from orchestrator.report.series import compare
    from orchestrator.report.tables import summaries
    from orchestrator.sweeps.folder import read_index

    if (found := find_runs([folder])).runs:
        for figures in summaries(compare(found.runs).series):
            table = Table(*figures.columns, box=box.MARKDOWN)
            for row in figures.rows:
                table.add_row(*map(str, row))
            print(f"{figures.title}. {figures.note}")
            Console(width=_TABLE_WIDTH, markup=False, emoji=False).print(table)
        say(f"For the curves: rwpeer report {shlex.quote(str(folder))} --out report.html")
    index = read_index(folder)
    cells, trials = index.cells, index.trials
    if failed := [listed for listed in trials if listed.error]:
        say(f"{len(failed)} of {len(trials)} trials failed, and so were not chosen.")
    if failed := [listed for listed in cells if listed.error]:
        raise RunError(
            f"{len(failed)} of {len(cells)} cells failed, and the same command tries them again. "
            f"The first is {failed[0].about}: {failed[0].error.splitlines()[0]}"
        )


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Of runs or sweeps, or holding such.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE.html", help="PDF and CSV files go into FILE-files.")
    ] = Path("report.html"),
) -> None:
    """Write one page with the curves and tables of runs and sweeps."""
    from orchestrator.report.runs import find_runs

    with needing_extra("plot", "`report`"):
        from orchestrator.report.page import files_folder, write_report

    write_report(found := find_runs(folders), out)
    if found.missing:
        say(f"Left out: {len(found.missing)} that failed or did not finish. The page lists them.")
    print(out, files_folder(out), sep="\n")
