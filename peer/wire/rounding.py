"""The arithmetic of the `delta` codec, on NumPy's arrays or on a GPU's.

Reconstruction takes single IEEE operations, one call each so that no compiler fuses them. It
therefore gives the same bits on every processor.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_LEVEL = 2**20


class Processor(NamedTuple):
    """A library with NumPy's names, and the way to its arrays and back."""

    library: ModuleType = np
    upload: Callable[[Array], Any] = lambda array: array
    download: Callable[[Any], Array] = lambda array: array


class TooFarError(Exception):
    def __init__(self, too_far: Array) -> None:
        self.too_far = too_far  # for each value


class Lattice:
    """The values that a receiver can rebuild: level × step, less a dither, from gain × old."""

    def __init__(self, on: Processor, old: Array, step: Array, gain: Array, dither: Array) -> None:
        """`dither` has a random int16 for each value."""
        self._on, self._old, self._step = on, on.upload(old), on.upload(step)
        self._predicted = self._old * on.upload(gain)
        self._dither = on.library.asarray(on.upload(dither), dtype=self._old.dtype)
        self._dither += 0.5
        self._dither *= 2.0**-16

    def round(self, values: Array) -> tuple[Array, Array]:
        """The symbols, in the narrowest type, and the values that they stand for.

        A symbol is a negative level, or any other plus 1. Symbol 0 leaves a value as it is.
        """
        xp, new = self._on.library, self._on.upload(values)
        levels = new - self._predicted
        levels /= self._step
        levels += self._dither
        xp.round(levels, out=levels)
        furthest = float(xp.maximum(levels.max(), -levels.min()))
        if not furthest < MAX_LEVEL:  # nor is NaN
            raise TooFarError(self._on.download(~(abs(levels) < MAX_LEVEL)))
        integer = xp.int8 if furthest < 127 else xp.int16 if furthest < 32767 else xp.int32
        symbols = xp.asarray(levels, dtype=integer)
        symbols += symbols >= 0
        symbols *= new != self._old
        return self._on.download(symbols), self._values(symbols)

    def values(self, symbols: Array) -> Array:
        return self._values(self._on.upload(symbols))

    def _values(self, symbols: Any) -> Array:
        """Subtracting the dither again leaves an error that is uniform, whatever the value."""
        xp = self._on.library
        levels = symbols - xp.asarray(symbols > 0, dtype=symbols.dtype)
        values = xp.asarray(levels, dtype=self._old.dtype)
        values -= self._dither
        values *= self._step
        values += self._predicted
        if xp.count_nonzero(symbols) < len(symbols):
            values = xp.where(symbols == 0, self._old, values)
        return self._on.download(values)
