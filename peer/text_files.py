"""Reading the small text files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from peer.errors import UserError

MAX_TEXT_BYTES = 32 * 2**20


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Does text lack its quotes?") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None
