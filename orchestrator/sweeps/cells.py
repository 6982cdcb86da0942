"""One run of a sweep, and what is heard of it."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.run_folder import Plan
from peer.settings import parse_settings

# A sweep's cores go to its cells. With one thread, the figures do not depend on their number.
_DEFAULTS = {"threads": 1, "workers": 0}


class Cell(NamedTuple):
    name: str  # of its folder: equal exactly where the runs are the same
    values: dict[str, Any]
    updates: int
    threads: int

    @classmethod
    def of(cls, values: dict[str, Any]) -> Cell:
        plan = plan_of(values := _DEFAULTS | _options_together(values))
        settings = plan.settings
        name = f"{Path(settings.algorithm).stem}-seed{settings.seed}-{plan.digest[:10]}"
        return cls(name, values, settings.updates, settings.threads or 1)


def setting_of(key: str) -> str:
    return "options" if key.startswith("options.") else key


def _options_together(values: dict[str, Any]) -> dict[str, Any]:
    options = {k.removeprefix("options."): v for k, v in values.items() if setting_of(k) != k}
    rest = {key: value for key, value in values.items() if setting_of(key) == key}
    return {"options": options} | rest if options else rest


def plan_of(values: dict[str, Any]) -> Plan:
    return Plan.make("simulate", parse_settings(values))


class News(NamedTuple):
    cell: str
    updates: int = 0
    has_ended: bool = False
    error: str = ""


# Runs cells in their folders under a root. Closing the generator stops them.
Runner = Callable[[Sequence[Cell], Path], Generator[News]]
