"""From a sheet's text to numbers and hashed categories."""

import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from peer.errors import UserError
from peer.tasks.csv_file import Sheet
from peer.tasks.names import key_of

_MISSING = r"(?i)^(|-+|–|\?|\.|n/?a|nan|null|[+-]?inf(inity)?|#n/a|#[a-z]+(/0)?[!?])$"  # noqa: RUF001
_MISSING_CLASS = r"(?i)^(n/a|nan|#n/a|#[a-z]+(/0)?[!?])$"  # NA and - may be classes
_GROUPING = r" '\x{2019}\x{a0}\x{202f}"
_CURRENCY = r"\s*[$€£¥]\s*"
_DATE_OR_TIME = (
    r"(?i)^(\d{1,4}[-./ ]+(\d\d?|[a-z]{3,9})[-./ ]+\d{1,4}|[a-z]{3,9}\.? \d\d?,? \d{4}|\d\d?:\d\d)"
    r"([T ,:].*)?$"
)
_SAMPLED_CELLS = 2000


class Column(NamedTuple):
    name: str
    kind: Literal["numbers", "text", "dates", "empty"]
    # Each cell as the bits of a float64, NaN if it is missing; or as a hash of its text.
    cells: NDArray[np.int64]

    @property
    def numbers(self) -> NDArray[np.float64]:
        return self.cells.view(np.float64)

    @property
    def given(self) -> NDArray[np.bool_]:
        given: NDArray[np.bool_] = self.cells != _bits(math.nan)
        return given


def parse_columns(
    sheet: Sheet, as_text: Collection[str], decimal_mark: str | None, label_key: str = ""
) -> list[Column]:
    """`as_text` has the keys of the columns that may mix numbers and text."""
    mark = decimal_mark or _decimal_mark(sheet, as_text)
    return [
        _parse(sheet, name, key_of(name) in as_text, mark, key_of(name) == label_key)
        for name in sheet.columns
    ]


def hash_of(text: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(key_of(text).encode()), signed=True)


def _parse(sheet: Sheet, name: str, may_mix: bool, mark: str, is_label: bool) -> Column:
    text = sheet.columns[name]
    numbers = _numbers(text, mark)
    is_number = ~np.isnan(numbers)
    cells = np.where(is_number, numbers + 0.0, math.nan).view(np.int64)  # −0 is 0
    rest = np.flatnonzero(~is_number)
    missing = _MISSING_CLASS if is_label and (may_mix or not is_number.any()) else _MISSING
    rest = rest[~_matches(text.take(rest), missing)]
    others = text.take(rest)
    if is_number.any() and not may_mix and _matches(others, "(?i)^none$").all():
        return Column(name, "numbers", cells)
    if not len(rest):
        return Column(name, "numbers" if is_number.any() else "empty", cells)
    if not may_mix and is_number.sum() >= len(rest):
        raise UserError(
            f"{sheet.path}, row {sheet.row_numbers[rest[0]]}: '{others[0].as_py():.50}' is no "
            f"number, as most of column '{name}' are. Mend the cell, or list the column under "
            "`categorical` or `ignore`."
        )
    if not may_mix and _matches(others[:_SAMPLED_CELLS], _DATE_OR_TIME).mean() > 0.5:
        return Column(name, "dates", cells)
    coded = pc.dictionary_encode(others).combine_chunks()
    cells[rest] = np.array([*map(hash_of, coded.dictionary.to_pylist())], np.int64)[
        coded.indices.to_numpy()
    ]
    return Column(name, "text", cells)


def _numbers(text: Any, mark: str) -> NDArray[np.float64]:
    """NaN for what is no number."""
    try:
        if mark == ".":  # the common case, without the patterns
            return _finite(pc.if_else(pc.equal(text, ""), None, text))
    except pa.ArrowInvalid:
        pass
    bare = pc.replace_substring(pc.replace_substring_regex(text, _CURRENCY, ""), "−", "-")
    bare = pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")  # as accountants write it
    bare = pc.if_else(pc.match_substring_regex(bare, _number_pattern(mark)), bare, None)
    digits = pc.replace_substring_regex(bare, rf"[^0-9eE+\-{mark}]", "")
    digits = pc.replace_substring(digits, mark, ".")
    is_percent = pc.ends_with(bare, "%")
    # As an exponent, so that 12.3% has the very bits of 0.123.
    return _finite(pc.if_else(is_percent, pc.binary_join_element_wise(digits, "e-2", ""), digits))


def _finite(text: Any) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = pc.cast(text, pa.float64()).to_numpy()
    return np.where(np.isfinite(numbers), numbers, math.nan)


def _number_pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_GROUPING}{'.' if mark == ',' else ','}]\d{{3}})+"
    return rf"^[+-]?((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+|\s?%)?$"


def _decimal_mark(sheet: Sheet, as_text: Collection[str]) -> str:
    """1.234 can be read in two ways, but a file that also has 0.5 cannot."""
    votes, doubtful = dict.fromkeys(".,", 0), None
    for name, column in sheet.columns.items():
        if key_of(name) not in as_text:
            marked = pc.or_(*(pc.match_substring(column, mark) for mark in ".,"))
            some = column.filter(marked)[:_SAMPLED_CELLS]
            point, comma = (~np.isnan(_numbers(some, mark)) for mark in ".,")
            votes["."] += int((point & ~comma).sum())
            votes[","] += int((comma & ~point).sum())
            if (point & comma).any():
                doubtful = doubtful or (name, some.filter(point & comma)[0].as_py())
    # Semicolons speak for a decimal comma, and the points might be in version numbers.
    disputed = votes["."] and (
        votes[","] or (sheet.separator == ";" and doubtful and "," in doubtful[1])
    )
    if doubtful and (disputed or not any(votes.values())) and sheet.separator != ",":
        raise UserError(
            f"{sheet.path}: '{doubtful[1]}' in column '{doubtful[0]}' can be read in two ways. "
            "Set `decimal_mark` to point or comma."
        )
    return max(votes, key=votes.__getitem__)


def _matches(text: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(text, pattern), bool)


def _bits(number: float) -> np.int64:
    return np.float64(number).view(np.int64)
