"""A run's folder as bytes, taken and restored so that the run can go on from either end."""

import shutil
from pathlib import Path, PurePath

from orchestrator import run_folder as files
from peer.disk import write_durably

Snapshot = dict[str, bytes]
# Each is worth nothing without those before it. The checkpoint comes last.
_IN_ORDER = (
    *(files.RUN_FILE, files.JOURNAL_FILE, files.METRICS_FILE),
    *(files.MODEL_FILE, files.RESULT_FILE),
)


def snapshot(folder: Path) -> Snapshot:
    """Of a run that may be going on, so the files are read from the last to the first."""
    paths = [*map(folder.joinpath, _IN_ORDER), *folder.glob(f"{files.CHECKPOINT_FOLDER}/[!.]*")]
    return {str(p.relative_to(folder)): p.read_bytes() for p in reversed(paths) if p.exists()}


def restore(content: Snapshot, folder: Path) -> None:
    checkpoint = {f"{files.CHECKPOINT_FOLDER}/{PurePath(name).name}" for name in content}
    for name in (*_IN_ORDER, *checkpoint):
        if name in content:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_durably(folder / name, content[name])
    if files.RESULT_FILE in content:
        (folder / files.JOURNAL_FILE).unlink(missing_ok=True)
        shutil.rmtree(folder / files.CHECKPOINT_FOLDER, ignore_errors=True)
