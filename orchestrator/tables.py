"""Edge lists and hosts files: a few fields on each line, as people type or export them."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from peer.errors import UserError
from peer.folder import OPERATOR
from peer.text_files import read_text

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_FIELD = re.compile(r"""[^\s,;|"']+""")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_TITLE_LINES = 10


def rows(path: Path, columns: Sequence[set[str]]) -> Iterator[tuple[str, list[str]]]:
    """Each line's place, for messages, and its fields. Comments and blank lines are skipped.

    `columns` has the headings that each wanted column goes by. Under a header with them, a title
    above it, other columns and the columns' order do not matter.
    """
    lines = read_text(path).splitlines()
    first, separator, wanted = _header(path, lines, columns)
    for number, line in enumerate(lines[first:], start=first + 1):
        if separator and not line.lstrip().startswith("#"):
            cells = _cells(line, separator)
            line = " ".join(cells[index] for index in wanted if index < len(cells))
        if error := _SPREADSHEET_ERROR.search(line):
            raise UserError(f"{path}, line {number}: a cell holds the error {error[0]}.")
        if fields := _FIELD.findall(line.partition("#")[0]):
            yield f"{path}, line {number}", fields


def _header(
    path: Path, lines: list[str], columns: Sequence[set[str]]
) -> tuple[int, str, list[int]]:
    """The number of lines up to and with the header, its separator, and where the columns are."""
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        separator = next((mark for mark in ",;\t|" if mark in line), " ")
        cells = [cell.strip().lower() for cell in _cells(line, separator)]
        wanted = [i for headings in columns for i, cell in enumerate(cells) if cell in headings]
        if len(wanted) >= 2 and not line.lstrip().startswith("#"):
            if "weight" in cells:
                raise UserError(f"{path} has a weight column. Weigh peers with `shares` instead.")
            return number, separator, wanted
    return 0, "", []


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip(" ")[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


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
