"""Finds rwpeer's source, from which the image is built."""

import json
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit

from peer.errors import UserError

DOCKERFILE = "docker/Dockerfile"


def find_source(given: Path | None) -> Path:
    candidates = [given] if given else [Path(__file__).parents[2], *_installed_from(), Path()]
    for folder in candidates:
        if (folder / DOCKERFILE).is_file() and (folder / "peer").is_dir():
            return folder.resolve()
    where = f"{given} is not that" if given else "this installation does not lead to it"
    raise UserError(
        f"The image is built from rwpeer's source, and {where}. "
        f"Give --source a clone of rwpeer: the folder that has {DOCKERFILE}."
    )


def _installed_from() -> list[Path]:
    """pip notes the folder or URL that it was given."""
    notes = (package.read_text("direct_url.json") for package in distributions(name="rwpeer"))
    urls = (urlsplit(json.loads(note)["url"]) for note in notes if note)
    return [Path(unquote(url.path)) for url in urls if url.scheme == "file"]
