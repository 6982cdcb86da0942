"""Settings as users give them: in RUN.toml, and in flags above it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from peer.catalog import refuse_unused
from peer.errors import UserError
from peer.settings import CODE_SETTINGS, NAMES_OR_PATHS, Settings, parse_settings
from peer.text_files import read_toml


def load_settings(file: Path | None, flags: dict[str, Any], for_hosts: bool = False) -> Settings:
    """With `for_hosts`, `data` and `weights` are each host's own, and stay as typed."""
    given = given_settings(file, flags, ["data", "weights"] if for_hosts else [])
    settings = parse_settings({"partition": "none"} | given if for_hosts else given)
    refuse_unused(given, dict(settings))
    return settings


def given_settings(
    file: Path | None, flags: dict[str, Any], as_typed: Collection[str] = ()
) -> dict[str, Any]:
    """A path in the file starts at the file, one in a flag at the working directory."""
    from_file = settings_in(read_toml(file), file) if file else {}
    return resolved(from_file, file.parent if file else Path(), as_typed) | resolved(
        flags, Path(), as_typed
    )


def resolved(given: dict[str, Any], origin: Path, as_typed: Collection[str] = ()) -> dict[str, Any]:
    values = dict(given)
    for key, names in NAMES_OR_PATHS.items():
        if not isinstance(value := values.get(key), str) or not value.strip():
            continue  # for `parse_settings` to refuse
        if value.strip().lower() in names:
            values[key] = value.strip().lower()
        elif key not in as_typed and (key not in CODE_SETTINGS or value.endswith(".py")):
            values[key] = str((origin / Path(value).expanduser()).resolve())
    return values


def settings_in(table: dict[str, Any], file: Path) -> dict[str, Any]:
    for key, value in (values := spelt_alike(table, file)).items():
        if isinstance(value, dict) and key != "options":
            raise UserError(f"{file}: settings stand at the top, not under [{key}].")
    return values


def spelt_alike(table: dict[str, Any], file: Path) -> dict[str, Any]:
    """Keys may be spelt as the flags are, and in any letter case."""
    values: dict[str, Any] = {}
    for typed_key, value in table.items():
        if (key := typed_key.lower().replace("-", "_")) in values:
            raise UserError(f"{file}: '{key}' is given twice.")
        values[key] = value
    return values
