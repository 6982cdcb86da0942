"""Every setting as a flag."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from peer.settings import Settings

# Each panel of the help begins at one of these.
_PANELS = {
    "task": "Task",
    "label": "The task table",
    "model": "The model",
    "topology": "Graph",
    "algorithm": "Training",
    "optimizer": "Methods in rounds (simulate)",
    "precision": "Hardware",
    "failure_timeout_s": "Faults",
    "offline_share": "Staged outages (run and simulate)",
}
_MAX_CHOICES_CHARS = 24  # longer ones would squeeze the descriptions, which then name them


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the command's `flags` parameter by one option for each setting."""
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"]
    added, panel = [], ""
    for key, field in Settings.model_fields.items():
        panel = _PANELS.get(key, panel)
        literal = get_origin(field.annotation) is Literal
        choices = "|".join(get_args(field.annotation)) if literal else ""
        option = typer.Option(
            help=field.description,
            metavar=choices if 0 < len(choices) <= _MAX_CHOICES_CHARS else "VALUE",
            show_default=str(field.default) if field.default not in (None, ()) else False,
            rich_help_panel=panel,
        )
        kind = bool | None if field.annotation is bool else str | None
        keyword = inspect.Parameter.KEYWORD_ONLY
        added.append(
            inspect.Parameter(key, keyword, default=None, annotation=Annotated[kind, option])
        )

    @functools.wraps(command)
    def collecting(**arguments: Any) -> None:
        given = {key: arguments.pop(key) for key in Settings.model_fields}
        command(
            flags={key: value for key, value in given.items() if value is not None}, **arguments
        )

    collecting.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    collecting.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return collecting
