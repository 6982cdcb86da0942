"""Every setting as a flag, and RUN.toml beneath the flags."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from peer.errors import UserError
from peer.settings import NAMES_OR_PATHS, Settings, parse_settings
from peer.text_files import read_toml

# Each panel of the help begins at one of these.
_PANELS = {
    "task": "Task",
    "label": "The task table",
    "model": "The task images",
    "topology": "Graph",
    "algorithm": "Training",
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


def load_settings(file: Path | None, flags: dict[str, Any], for_hosts: bool = False) -> Settings:
    """With `for_hosts`, `data` and `weights` are each host's own, and stay as typed."""
    if not for_hosts:
        return parse_settings(given_settings(file, flags))
    return parse_settings({"partition": "none"} | given_settings(file, flags, ["data", "weights"]))


def given_settings(
    file: Path | None, flags: dict[str, Any], as_typed: Collection[str] = ()
) -> dict[str, Any]:
    """A path in the file starts at the file, one in a flag at the working directory."""
    values = (_read_run_file(file) if file else {}) | flags
    for key, names in NAMES_OR_PATHS.items():
        if not isinstance(value := values.get(key), str) or not value.strip():
            continue  # for `parse_settings` to refuse
        if value.strip().lower() in names:
            values[key] = value.strip().lower()
        elif key not in as_typed and (key != "task" or value.endswith(".py")):
            origin = file.parent if file and key not in flags else Path()
            values[key] = str((origin / Path(value).expanduser()).resolve())
    return values


def _read_run_file(file: Path) -> dict[str, Any]:
    """Keys may be spelt as the flags are, and in any letter case."""
    values: dict[str, Any] = {}
    for typed_key, value in read_toml(file).items():
        key = typed_key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise UserError(f"{file}: settings stand at the top, not under [{typed_key}].")
        if key in values:
            raise UserError(f"{file}: '{key}' is given twice.")
        values[key] = value
    return values
