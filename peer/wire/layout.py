"""Where each tensor lies in a payload. Both ends know it, so a payload is the values alone."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer.protocol.values import Buffer

# A value is NaN or infinite when all of its exponent's bits are set.
_EXPONENT_BITS: dict[str, np.unsignedinteger] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    "float32": np.uint32(0x7F80_0000),
    "complex64": np.uint32(0x7F80_0000),
    "float64": np.uint64(0x7FF0_0000_0000_0000),
}
# Starts the name of an algorithm's bytes. As the narrowest type, they lie after the model's.
LUGGAGE = "rwpeer.travels."
_BLOCK_BYTES = 2**18  # stays in the cache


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
    frozen: str = ""  # the checksum of the model's other tensors, which do not travel

    @classmethod
    def from_json(cls, text: bytes) -> Layout:
        rows, frozen = json.loads(text)
        slots = (Slot(name, kind, tuple(shape), *span) for name, kind, shape, *span in rows)
        return cls(tuple(slots), frozen)

    @cached_property
    def json(self) -> bytes:
        return json.dumps([self.slots, self.frozen], separators=(",", ":")).encode()

    @cached_property
    def size_bytes(self) -> int:
        return max((slot.end for slot in self.slots), default=0)

    @cached_property
    def of_model(self) -> Layout:
        return Layout(tuple(s for s in self.slots if not s.name.startswith(LUGGAGE)), self.frozen)

    @cached_property
    def spans(self) -> dict[str, tuple[int, int]]:
        """The first byte and the end for each type. Its tensors lie together."""
        spans: dict[str, tuple[int, int]] = {}
        for slot in self.slots:
            start, end = spans.get(slot.dtype, (slot.start, slot.end))
            spans[slot.dtype] = (min(start, slot.start), max(end, slot.end))
        return spans

    @cached_property
    def strides(self) -> list[list[int]]:
        shapes = (slot.shape for slot in self.slots)
        return [[math.prod(shape[axis + 1 :]) for axis in range(len(shape))] for shape in shapes]

    def sha256(self, payload: Buffer) -> str:
        """Equal exactly when all names, types, shapes and values are."""
        digest = hashlib.sha256(self.of_model.json)
        digest.update(memoryview(payload)[: self.of_model.size_bytes])
        return digest.hexdigest()

    def __str__(self) -> str:
        values = sum(math.prod(slot.shape) for slot in self.slots)
        about = f"shapes {hashlib.sha256(Layout(self.slots).json).hexdigest()[:12]}"
        about += f", frozen weights {self.frozen[:12]}" if self.frozen else ""
        return f"{values:,} values in {len(self.slots)} tensors ({about})"


class BadPayloadError(Exception):
    pass


class PayloadCheck:
    """Accepts weights of the right size that are finite wherever the initial model is."""

    def __init__(self, layout: Layout, initial: Buffer) -> None:
        self.layout = layout
        floats = [dtype for dtype in layout.spans if dtype in _EXPONENT_BITS]
        self._allowed = {dtype: self._not_finite(initial, dtype) for dtype in floats}

    def __call__(self, payload: Buffer) -> None:
        if len(payload) != self.layout.size_bytes:
            raise BadPayloadError(f"{len(payload)} bytes for a model of {self.layout.size_bytes}")
        for dtype, allowed in self._allowed.items():
            offsets = self._not_finite(payload, dtype)
            if len(offsets) and len(offsets := np.setdiff1d(offsets, allowed, assume_unique=True)):
                name = next(s.name for s in self.layout.slots if s.start <= offsets[0] < s.end)
                raise BadPayloadError(f"'{name}' has become NaN or infinite")

    def _not_finite(self, payload: Buffer, dtype: str) -> NDArray[np.intp]:
        """Their offsets in the payload."""
        (first, end), bits = self.layout.spans[dtype], _EXPONENT_BITS[dtype]
        offsets = [np.empty(0, np.intp)]
        for start in range(first, end, _BLOCK_BYTES):
            block = memoryview(payload)[start : min(end, start + _BLOCK_BYTES)]
            exponents: NDArray[np.unsignedinteger] = np.frombuffer(block, bits.dtype) & bits
            if exponents.max() == bits:
                offsets.append(start + bits.itemsize * np.flatnonzero(exponents == bits))
        return np.concatenate(offsets)
