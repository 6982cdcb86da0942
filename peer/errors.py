"""Errors that are the user's to mend."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in what the user gave. The message names the cause; no traceback is shown."""


class RunError(Exception):
    """The input was fine, but the work could not be done."""


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{feature} needs {error.name}: in the checkout, pip install '.[{extra}]'"
        ) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error: the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
