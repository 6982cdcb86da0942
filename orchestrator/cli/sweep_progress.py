"""The progress of a sweep, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from orchestrator.cli.progress import LOG_LINE_S
from orchestrator.sweeps.cells import News
from orchestrator.sweeps.sweep import Job, Watcher

_MAX_BARS = 16
_ESTIMATE_FROM_S = 3600  # cells differ widely in speed


@contextmanager
def sweep_progress() -> Iterator[Watcher]:
    """Bars in a terminal; a line for each cell, and one now and then, in anything else."""
    console = Console(stderr=True)
    with Progress(
        BarColumn(20),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        speed_estimate_period=_ESTIMATE_FROM_S,
        disable=not console.is_terminal,
    ) as bars:
        yield partial(_stage, bars)


def _stage(bars: Progress, stage: str, to_do: list[Job], done: int) -> Callable[[News], None]:
    jobs, total = {job.cell.name: job for job in to_do}, done + len(to_do)
    running, own_bars, said_s = dict[str, int](), dict[str, TaskID](), time.monotonic()
    ended_updates = 0
    for earlier in bars.task_ids:
        bars.remove_task(earlier)
    overall = bars.add_task(stage, total=sum(job.cell.updates for job in to_do))

    def say(line: str) -> None:
        nonlocal said_s
        said_s = time.monotonic()
        bars.console.print(Text(line), soft_wrap=True)

    def show(news: News) -> None:
        nonlocal done, ended_updates
        cell, listed = jobs[news.cell]
        running[cell.name] = news.updates
        if news.has_ended:
            done, ended_updates = done + 1, ended_updates + cell.updates
            del running[cell.name]
            if cell.name in own_bars:
                bars.remove_task(own_bars.pop(cell.name))
            how = f"failed: {listed.about}: {news.error}" if news.error else f"done: {listed.about}"
            say(f"{done}/{total} {how}")
        elif cell.name in own_bars:
            bars.update(own_bars[cell.name], completed=news.updates)
        elif news.updates and len(own_bars) < _MAX_BARS:
            own_bars[cell.name] = bars.add_task(listed.about, True, cell.updates, news.updates)
        about = f"{stage}: {done} of {total} done, {len(running)} running"
        bars.update(overall, completed=ended_updates + sum(running.values()), description=about)
        if bars.disable and time.monotonic() > said_s + LOG_LINE_S:
            shares = (f"{at / jobs[name].cell.updates:.0%}" for name, at in running.items())
            say(f"{about}, at {', '.join(shares)}")

    say(f"{stage}: {len(to_do)} to run" + f", {done} done before" * bool(done))
    return show
