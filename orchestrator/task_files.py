"""The files that make up a user's task or algorithm."""

import contextlib
from modulefinder import ModuleFinder
from pathlib import Path

from peer.errors import UserError


def task_files(task: str) -> list[Path]:
    """The file, then the modules beside it that it imports. Runs none of them."""
    if not task.endswith(".py"):
        return []
    file = Path(task)
    if not file.is_file():
        raise UserError(f"The file {file} does not exist.")
    finder = ModuleFinder(path=[str(file.parent)])
    # The finder stumbles over bad code, which importing the task reports, and over folders
    # without an __init__.py.
    with contextlib.suppress(SyntaxError, ImportError, AttributeError, ValueError):
        finder.run_script(str(file))
    found = {getattr(module, "__file__", None) for module in finder.modules.values()}
    return [file, *sorted({Path(path) for path in found if path} - {file})]
