"""A CSV file as spreadsheets save it, to columns of text."""

import csv
import io
import itertools
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from peer.errors import UserError, suggest
from peer.tasks.names import MAX_NAME_CHARS, key_of, listed, tidied

MAX_COLUMNS = 5000
_SEPARATORS = ",;\t|"
_HEAD_CHARS, _MAX_ROWS_ABOVE_HEADER = 2**21, 100
_TAIL_BYTES = 1024
_BLOCK_BYTES = 2**22  # also the limit on a row
_MAX_SUMMARY_ROWS = 4
_SUMMARY_ROW = r"(?i)^(grand |sub-?)?(totals?|sum|average)\s*:?$"


class Sheet(NamedTuple):
    path: Path
    separator: str
    columns: dict[str, Any]  # Arrow arrays of trimmed text, by the header's names
    row_numbers: NDArray[np.int64]  # as a spreadsheet shows them

    def only(self, keys: set[str]) -> Sheet:
        return self._replace(columns={n: c for n, c in self.columns.items() if key_of(n) in keys})

    def labelled(self, key: str) -> Sheet:
        """The rows that have a cell in that column, less the totals at the foot."""
        (label,) = self.only({key}).columns.values()
        keep = pc.not_equal(label, "").to_numpy().copy()
        if len(broken := np.flatnonzero(pc.match_substring_regex(label, "[\r\n]"))):
            row = self.row_numbers[broken[0]]
            raise UserError(
                f"{self.path}, row {row}: the label has a line break. Is a quote astray?"
            )
        if len(keep):
            leading = next((c for c in self.columns.values() if c[-1].as_py()), label)
            marked = np.flatnonzero(pc.match_substring_regex(leading, _SUMMARY_ROW))
            if len(marked) <= _MAX_SUMMARY_ROWS and (marked >= len(keep) - len(marked)).all():
                keep[marked] = False
        columns = {name: each.filter(keep) for name, each in self.columns.items()}
        return self._replace(columns=columns, row_numbers=self.row_numbers[keep])


def read_sheet(path: Path, wanted: list[str]) -> Sheet:
    """The header is the first row that has the wanted columns, which also settles the separator."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = file.read(_HEAD_CHARS)
        if not head.strip():
            return Sheet(
                path,
                ",",
                {name: pa.chunked_array([[]], pa.string()) for name in wanted},
                np.arange(0),
            )
        separator, header_row, names = _header(path, head, wanted)
        cells, row_numbers = _body(path, separator, header_row, len(names))
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        raise UserError(f"{path} is not a table: {str(error).splitlines()[0]:.200}") from None
    keep = _holds_data(cells, names)
    # A column without a name is a spreadsheet's margin, or the index that pandas writes.
    columns = {name: column.filter(keep) for name, column in zip(names, cells, strict=True) if name}
    return Sheet(path, separator, columns, row_numbers[keep])


def _header(path: Path, head: str, wanted: list[str]) -> tuple[str, int, list[str]]:
    keys, rows = set(map(key_of, wanted)), []
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
        # An endless field, as another separator's quotes can make.
        with suppress(csv.Error):
            for number, row in enumerate(itertools.islice(reader, _MAX_ROWS_ABOVE_HEADER), 1):
                named = {key_of(cell) for cell in row} - {""}
                if len(named) > 1 or len(keys) == 1 == len(row) == number:
                    rows.append((len(named & keys), len(named), separator, number, row))
    if not rows:
        raise UserError(f"{path} has no header with two columns, separated by , ; | or a tab.")
    # A title may mention the label, and so may a row of data: the first that is wide enough.
    most_keys, most_names, separator, *_ = max(rows)
    number, row = next(
        (number, row)
        for found, names, own_separator, number, row in rows
        if (found, own_separator) == (most_keys, separator) and 2 * names > most_names
    )
    names = [tidied(cell) for cell in row]
    counts = Counter(key_of(name) for name in names if name)
    if missing := [name for name in wanted if key_of(name) not in counts]:
        hint = suggest(missing[0], counts)
        raise UserError(f"{path} has no column {listed(missing)} in its header.{hint}")
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"{path} has several columns named {listed(twice)}.")
    if len(names) > MAX_COLUMNS or max(map(len, names)) > MAX_NAME_CHARS:
        raise UserError(
            f"{path} is past the limit of {MAX_COLUMNS:,} columns, with names of {MAX_NAME_CHARS} "
            "characters."
        )
    return separator, number, names


def _body(
    path: Path, separator: str, header_row: int, width: int
) -> tuple[list[Any], NDArray[np.int64]]:
    skipped, ragged = [], []

    def judge(row: Any) -> str:
        if row.number > header_row and row.text.strip(f'{separator} \t"'):
            ragged.append(row)
        skipped.append(row.number)
        return "error" if ragged else "skip"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise UserError(
            f"{path}, row {ragged[0].number}: it has {ragged[0].actual_columns} cells, and the "
            f"header has {width}. Is it a note, or is a quote or a '{separator}' astray?"
        ) from None
    numbers = np.delete(np.arange(len(table) + len(skipped) + 1), [0, *skipped])
    last = table.columns[-1][-1].as_py().strip() if len(table) else ""
    if "\n" in last and _ends_unquoted(path, last):
        raise UserError(f"{path}, row {numbers[-1]}: a quote is opened there, and never closed.")
    first = int(np.searchsorted(numbers, header_row, side="right"))
    return [pc.utf8_trim_whitespace(column[first:]) for column in table.columns], numbers[first:]


def _ends_unquoted(path: Path, last_cell: str) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().rstrip().endswith(last_cell.encode()[-8:])


def _holds_data(cells: list[Any], names: list[str]) -> NDArray[np.bool_]:
    """Not an empty row, or the header once more."""
    filled = np.zeros(len(cells[0]), bool)
    header = np.ones(len(cells[0]), bool)
    for column, name in zip(cells, names, strict=True):
        filled |= pc.not_equal(column, "").to_numpy()
        header &= pc.equal(column, name).to_numpy()
    return filled & ~header
