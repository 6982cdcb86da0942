"""Edge lists and hosts files: a few fields on each line, as people type or export them."""

import re
from collections.abc import Iterator
from pathlib import Path

from peer.errors import UserError
from peer.text_files import read_text

OPERATOR = "operator"
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_FIELD = re.compile(r"""[^\s,;|"']+""")
_HEADINGS = {
    *("source", "target", "src", "dst", "from", "to", "node1", "node2"),
    *("name", "peer", "host", "hostname", "address", "host:port", "port", "ip"),
}


def rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line's place, for messages, and its fields. Skips comments, blanks and a header."""
    first = True
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        fields = _FIELD.findall(line.partition("#")[0])
        if not fields or line.lower().startswith("sep="):
            continue
        if not (first and {field.lower() for field in fields} <= _HEADINGS):
            yield f"{path}, line {number}", fields
        first = False


def checked_name(name: str, place: str) -> str:
    """A name goes into a certificate and becomes a folder, so its letter case cannot count."""
    if not _NAME.fullmatch(name) or ".." in name:
        raise UserError(
            f"{place}: {name!r:.80} cannot be a peer's name. Use up to 63 letters and digits, "
            "with '-', '_' or '.' between them."
        )
    if name.lower() == OPERATOR:
        raise UserError(f"{place}: the name '{OPERATOR}' is kept for the authority's folder.")
    return name
