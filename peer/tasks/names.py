"""Names of classes and columns, which people spell differently from host to host."""

import unicodedata
from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from peer.errors import UserError

MAX_CLASSES, MAX_NAME_CHARS = 10_000, 200
_NAMES_SHOWN = 5

Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Classes = Annotated[list[Name], Field(max_length=MAX_CLASSES)]


class Message(BaseModel):
    """Comes from another peer, or from a file."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def tidied(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def key_of(name: str) -> str:
    """Equal for names that differ only in letter case, spacing and invisible characters."""
    visible = "".join(filter(str.isprintable, tidied(name))) if not name.isprintable() else name
    return tidied(unicodedata.normalize("NFKC", visible)).casefold()


def merged_classes(names: Iterable[str]) -> list[str]:
    """One spelling of each, whatever order they come in."""
    spellings = {key_of(name): name for name in sorted(map(tidied, names))}
    if len(spellings) > MAX_CLASSES:
        raise UserError(f"There are {len(spellings):,} classes; the limit is {MAX_CLASSES:,}.")
    if any(len(name) > MAX_NAME_CHARS for name in spellings.values()):
        raise UserError(f"A class's name is longer than the limit of {MAX_NAME_CHARS} characters.")
    return [spellings[key] for key in sorted(spellings)]


def numbers_among(agreed: list[str], own: Iterable[str]) -> list[int]:
    """The place of each own class among the agreed ones, or −1."""
    places = {key_of(name): place for place, name in enumerate(agreed)}
    return [places.get(key_of(name), -1) for name in own]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
