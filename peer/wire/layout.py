"""Where each tensor lies in a payload. Both ends know it, so a payload is the values alone."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A value is NaN or infinite when all of its exponent's bits are set.
_EXPONENT_BITS: dict[str, np.unsignedinteger] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    "float32": np.uint32(0x7F80_0000),
    "complex64": np.uint32(0x7F80_0000),
    "float64": np.uint64(0x7FF0_0000_0000_0000),
}


class Slot(NamedTuple):
    """Little-endian values in row-major order. Tied tensors share their bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Layout:
    slots: tuple[Slot, ...]

    @classmethod
    def from_json(cls, text: bytes) -> "Layout":
        rows = json.loads(text)
        return cls(
            tuple(Slot(name, kind, tuple(shape), *span) for name, kind, shape, *span in rows)
        )

    @cached_property
    def json(self) -> bytes:
        return json.dumps(self.slots, separators=(",", ":")).encode()

    @cached_property
    def size_bytes(self) -> int:
        return max((slot.end for slot in self.slots), default=0)

    def sha256(self, payload: bytes) -> str:
        """Equal exactly when all names, types, shapes and values are."""
        digest = hashlib.sha256(self.json)
        digest.update(payload)
        return digest.hexdigest()

    def __str__(self) -> str:
        values = sum(math.prod(slot.shape) for slot in self.slots)
        return f"{values:,} values in {len(self.slots)} tensors (shapes {self.sha256(b'')[:12]})"


class BadPayloadError(Exception):
    pass


class PayloadCheck:
    """Accepts weights of the right size that are finite wherever the initial model is."""

    def __init__(self, layout: Layout, initial: bytes) -> None:
        self.layout = layout
        self._spans: dict[str, tuple[int, int]] = {}  # tensors of one type lie together
        for slot in layout.slots:
            if slot.dtype in _EXPONENT_BITS:
                start, end = self._spans.get(slot.dtype, (slot.start, slot.end))
                self._spans[slot.dtype] = (min(start, slot.start), max(end, slot.end))
        self._allowed = {dtype: self._not_finite(initial, dtype) for dtype in self._spans}

    def __call__(self, payload: bytes) -> None:
        if len(payload) != self.layout.size_bytes:
            raise BadPayloadError(f"{len(payload)} bytes for a model of {self.layout.size_bytes}")
        for dtype, allowed in self._allowed.items():
            offsets = np.setdiff1d(self._not_finite(payload, dtype), allowed, assume_unique=True)
            if len(offsets):
                name = next(s.name for s in self.layout.slots if s.start <= offsets[0] < s.end)
                raise BadPayloadError(f"'{name}' has become NaN or infinite")

    def _not_finite(self, payload: bytes, dtype: str) -> NDArray[np.intp]:
        """Their offsets in the payload."""
        (start, end), bits = self._spans[dtype], _EXPONENT_BITS[dtype]
        values: NDArray[np.unsignedinteger] = np.frombuffer(
            memoryview(payload)[start:end], bits.dtype
        )
        return start + bits.itemsize * np.flatnonzero(values & bits == bits)
