"""The live progress of `run` and `simulate`, on standard error."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from orchestrator.journal import Display, Tally

_REDRAW_S = 0.2
LOG_LINE_S = 10.0


@contextmanager
def progress_display(total_updates: int) -> Iterator[Display]:
    """Redraws in a terminal, and writes a line now and then into anything else."""
    console = Console(stderr=True)
    shown_s, shown_evaluation, shown_line = -math.inf, None, ""
    shown_traceback = ""
    first: tuple[float, int] | None = None

    def show(tally: Tally) -> None:
        nonlocal shown_s, shown_evaluation, shown_line, first, shown_traceback
        if tally.traceback and not shown_traceback:
            shown_traceback = "The task's code failed at {peer}:{text}".format_map(tally.traceback)
            console.print(Text(shown_traceback), soft_wrap=True)
        now_s, updates = time.monotonic(), tally.visit.get("updates", 0)
        interval_s = _REDRAW_S if console.is_terminal else LOG_LINE_S
        if not updates or (now_s < shown_s + interval_s and tally.evaluation is shown_evaluation):
            return
        shown_s, shown_evaluation = now_s, tally.evaluation
        if first is None or updates <= first[1]:
            first, left_s = (now_s, updates), None
        else:
            left_s = (total_updates - updates) * (now_s - first[0]) / (updates - first[1])
        line = _describe(tally, total_updates, left_s)
        if console.is_terminal:
            live.update(Group(Text(line), ProgressBar(total_updates, updates)), refresh=True)
        elif line != shown_line:
            console.print(Text(shown_line := line), soft_wrap=True)

    # No thread for refreshing, and no redirection: `run` forks.
    with Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield show


def _describe(tally: Tally, total_updates: int, left_s: float | None) -> str:
    visit = tally.visit
    parts = [f"{visit['updates']}/{total_updates} updates"]
    parts.append(f"at {visit['peer']}" if visit["peer"] else f"round {visit['turn'] + 1}")
    if visit["train_loss"] is not None:
        parts.append(f"loss {visit['train_loss']:.3f}")
    if (accuracy := tally.evaluation.get("test_accuracy")) is not None:
        parts.append(f"accuracy {accuracy:.1%}")
    parts.append(f"{decimal(visit['bytes_sent'])} sent")
    states = {status["state"] for status in tally.statuses.values()}
    if states == {"paused"}:
        parts.append("paused: too few peers")
    elif left_s is not None:
        parts.append(f"{timedelta(seconds=round(left_s))} left")
    return "  ".join(parts)
