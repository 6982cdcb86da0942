"""A user's graph: two peers a line, joined both ways."""

import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.tables import checked_name, rows
from peer.errors import UserError, suggest

_COLUMNS = [{"source", "src", "from"}, {"target", "dst", "to"}]
_NUMBERED = re.compile(r"(?:peer-)?([0-9]{1,9})(?:\.0+)?", re.IGNORECASE)


def read_edges(path: Path, names: Sequence[str] | None) -> tuple[list[str], list[tuple[int, int]]]:
    """The peers' names, taken from the file unless given, and the edges between their numbers."""
    lines = []
    for place, fields in rows(path, _COLUMNS):
        fields = [field for field in fields if field not in ("-", "--", "<->", "{}")]
        if len(fields) != 2:
            raise UserError(
                f"{place}: expected two peers, found {' '.join(fields)!r:.80}. "
                "Edges are two-way and have no weight; start a title with '#'."
            )
        lines.append((place, fields))
    if not lines:
        raise UserError(f"{path} lists no edge. Write two peers a line, such as `0 1`.")

    typed = {field.lower(): checked_name(field, place) for place, pair in lines for field in pair}
    numbers = {key: int(match[1]) for key in typed if (match := _NUMBERED.fullmatch(key))}
    numbered = len(numbers) == len(typed)
    if names is None and not numbered and any(key[0].isdigit() for key in numbers):
        place, name = next((p, f) for p, pair in lines for f in pair if f.lower() not in numbers)
        raise UserError(
            f"{place}: '{name}' is a name, but other peers are numbers. Use one or the other; "
            "start a title with '#'."
        )
    if names is None:
        names = (
            [f"peer-{number}" for number in sorted(set(numbers.values()))]
            if numbered
            else sorted(typed.values(), key=str.lower)
        )
    index = {name.lower(): place for place, name in enumerate(names)}
    if numbered and not typed.keys() <= index.keys():
        by_name = {key: index.get(f"peer-{number}") for key, number in numbers.items()}
        if None in by_name.values():  # then they count the lines of the hosts file, from 0
            by_name = {key: number for key, number in numbers.items() if number < len(names)}
        index = {key: place for key, place in by_name.items() if place is not None}

    edges = []
    for place, pair in lines:
        for field in pair:
            if field.lower() not in index:
                hint = suggest(field, names) or " Numbers count the hosts from 0."
                raise UserError(f"{place}: '{field}' is not in the hosts file.{hint}")
        one, other = (index[field.lower()] for field in pair)
        if one == other:
            raise UserError(f"{place}: an edge joins '{pair[0]}' to itself.")
        edges.append((one, other))
    return list(names), edges
