"""Where the built-in tasks keep the data that they fetch."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from filelock import FileLock

from peer.errors import UserError

DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rwpeer"


def download(name: str, folder: Path, fetch: Callable[[], object]) -> None:
    """`fetch` does nothing if the data is there already. Peers on one host take turns."""
    try:
        with FileLock(folder / ".lock"), redirect_stdout(sys.stderr):
            fetch()
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot download {name} to {folder}: {' '.join(str(error).split())}. "
            "If you have a copy, give its folder with --data."
        ) from None
