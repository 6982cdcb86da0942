"""A model as its difference from a reference that both ends hold. docs/method.md has the format.

Reconstruction takes integer arithmetic and single IEEE operations, one NumPy call each so that no
compiler fuses them. It therefore gives the same bits on every processor.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from peer.wire.layout import BadPayloadError, Layout, Slot

Array = NDArray[Any]
_QUANTIZED_TYPES = ("float32", "float64")
_STEP = np.dtype("<f4")
# Processors differ in what they do with subnormal numbers, and nothing may overflow.
_FINEST_STEP, _COARSEST_STEP = 1e-25, 1e20
_MAX_STEPS_APART = 2**20
_DITHER_LEVELS = 2**16
_MAX_RELATIVE_COARSENESS = 1.25
_OWN_CODE_FROM_BYTES = 1024
# Little more than Huffman codes: a search for repeats would be slow, and find only runs of zeros.
_CODER = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class Coded(NamedTuple):
    payload: bytes
    weights: bytes  # as the receiver will have them
    grain: bytes  # for the next hop, unless a visit renews it


class Delta:
    """A grain is one float32 step per tensor, 0 for one that goes exactly; or empty, for all."""

    def __init__(self, layout: Layout) -> None:
        self._size_bytes = layout.size_bytes
        # Tied tensors once, and no empty ones.
        self._slots = sorted(
            {slot.start: slot for slot in layout.slots if slot.end > slot.start}.values(),
            key=lambda slot: slot.start,
        )

    def grain_after_visit(
        self, before: bytes, after: bytes, grain: bytes, trained: Collection[str], coarseness: float
    ) -> bytes:
        """Ties the noise that a hop adds to what the visit has changed.

        A small tensor gets finer steps: each of its values matters more, and it costs few bytes.
        """
        renewed = self._steps(grain).copy()
        sizes = {
            index: math.prod(slot.shape)
            for index, slot in enumerate(self._slots)
            if slot.name in trained and slot.dtype in _QUANTIZED_TYPES
        }
        typical_size = sum(size * size for size in sizes.values()) / max(1, sum(sizes.values()))
        with np.errstate(all="ignore"):
            for index, size in sizes.items():
                change = _values(after, self._slots[index]) - _values(before, self._slots[index])
                if changed := np.count_nonzero(change):
                    relative = min(math.sqrt(size / typical_size), _MAX_RELATIVE_COARSENESS)
                    rms = math.sqrt(np.square(change).sum() / changed)
                    renewed[index] = coarseness * relative * rms
        return renewed.tobytes()

    def encode(self, weights: bytes, grain: bytes, reference: bytes, seed: list[int]) -> Coded:
        used, arriving = self._steps(grain).copy(), bytearray(weights)
        gains = np.zeros_like(used)
        generator, widths, planes = np.random.PCG64(seed), bytearray(), []
        for index, slot in enumerate(self._slots):
            symbols = None
            if _is_usable(step := used[index], slot):
                old, new = _values(reference, slot), _values(weights, slot)
                with np.errstate(all="ignore"):
                    # Weight decay shrinks the old values, so a multiple of them is nearer.
                    gains[index] = np.fmin(np.fmax((old * new).sum() / (old * old).sum(), 0), 2)
                    predicted = old * gains[index]
                    steps_apart = (new - predicted) / step
                if np.abs(steps_apart).max() < _MAX_STEPS_APART:  # false for NaN too
                    dither = _dither(generator, old)
                    symbols = _quantize(steps_apart, dither) * (new != old)
                    _reconstruct(symbols, dither, step, predicted, old, _values(arriving, slot))
            if symbols is None:
                used[index], symbols = 0, _words(weights, slot) ^ _words(reference, slot)
            widths.append((int(symbols.max()).bit_length() + 7) // 8)
            planes += [plane.tobytes() for plane in _byte_planes(symbols)[: widths[-1]]]
        payload = b"".join(_compress([used.tobytes() + gains.tobytes() + widths, *planes]))
        return Coded(payload, bytes(arriving), _halved(used))

    def decode(self, payload: bytes, reference: bytes, seed: list[int]) -> Coded:
        """Raises `BadPayloadError`. Whatever the payload, it expands to no more than the model."""
        count = len(self._slots)
        offset = (2 * _STEP.itemsize + 1) * count
        content = _expand(payload, offset, offset + self._size_bytes)
        used, gains = np.frombuffer(content, _STEP, 2 * count).reshape(2, count)
        widths = content[offset - count : offset]
        generator, weights = np.random.PCG64(seed), bytearray(reference)
        for slot, step, gain, width in zip(self._slots, used, gains, widths, strict=True):
            words = _words(weights, slot)
            symbols = np.zeros(len(words), np.uint32 if step else words.dtype)
            start, offset = offset, offset + width * len(words)
            sound = width <= symbols.itemsize and (step == 0 or _is_usable(step, slot))
            if not sound or offset > len(content):
                raise BadPayloadError(f"the difference of '{slot.name}' is malformed")
            planes = np.frombuffer(content, np.uint8, offset - start, start)
            _byte_planes(symbols)[:width] = planes.reshape(width, len(words))
            if step:
                old = _values(reference, slot)
                with np.errstate(all="ignore"):
                    dither = _dither(generator, old)
                    _reconstruct(symbols, dither, step, old * gain, old, _values(weights, slot))
            else:
                words ^= symbols
        if offset != len(content):
            raise BadPayloadError("the difference is longer than its tensors")
        return Coded(payload, bytes(weights), _halved(used))

    def _steps(self, grain: bytes) -> Array:
        return np.frombuffer(grain, _STEP) if grain else np.zeros(len(self._slots), _STEP)


def _is_usable(step: np.float32, slot: Slot) -> bool:
    return bool(_FINEST_STEP < step < _COARSEST_STEP) and slot.dtype in _QUANTIZED_TYPES


def _halved(steps: Array) -> bytes:
    """However many peers only relay the model, their noise adds up to a third of one hop's."""
    return (steps / 2).tobytes()


def _values(weights: bytes | bytearray, slot: Slot) -> Array:
    return np.frombuffer(memoryview(weights)[slot.start : slot.end], slot.dtype)


def _words(weights: bytes | bytearray, slot: Slot) -> Array:
    """The bits of values of any type."""
    word_bytes = min(8, (slot.end - slot.start) // math.prod(slot.shape))
    return np.frombuffer(memoryview(weights)[slot.start : slot.end], f"<u{word_bytes}")


def _byte_planes(symbols: Array) -> Array:
    """A view with all the lowest bytes in its first row."""
    return symbols.view(np.uint8).reshape(len(symbols), -1).T


def _dither(generator: np.random.PCG64, like: Array) -> Array:
    """Uniform about 0. NumPy keeps a generator's raw bits the same across versions."""
    levels = generator.random_raw(len(like) // 4 + 1).view("<u2")[: len(like)]
    dither: Array = levels.astype(like.dtype)
    dither -= (_DITHER_LEVELS - 1) / 2
    dither *= 1 / _DITHER_LEVELS
    return dither


def _quantize(steps_apart: Array, dither: Array) -> Array:
    """Levels 0, −1, 1, −2, ... become symbols 1, 2, 3, 4, ... Symbol 0 leaves a value as it is."""
    levels = np.rint(steps_apart + dither).astype(np.int32)
    symbols: Array = ((levels << 1) ^ (levels >> 31)) + 1
    return symbols.view(np.uint32)


def _reconstruct(
    symbols: Array, dither: Array, step: np.float32, predicted: Array, old: Array, values: Array
) -> None:
    """Subtracting the dither again leaves an error that is uniform, whatever the value."""
    folded = symbols.view(np.int32) - 1
    values[:] = (folded >> 1) ^ -(folded & 1)
    values -= dither
    values *= step
    values += predicted
    np.copyto(values, old, where=symbols == 0)


def _compress(parts: list[bytes]) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_CODER).compressobj()
    for part in parts:
        if len(part) >= _OWN_CODE_FROM_BYTES:
            yield compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        yield compressor.compress(part)
    yield compressor.flush()


def _expand(payload: bytes, min_bytes: int, max_bytes: int) -> bytes:
    expander = zstandard.ZstdDecompressor(max_window_size=2**_CODER.window_log)
    try:
        content = expander.stream_reader(payload).read(max_bytes + 1)
    except zstandard.ZstdError as error:
        raise BadPayloadError(f"the difference does not expand: {error}") from None
    if not min_bytes <= len(content) <= max_bytes:
        raise BadPayloadError("the difference is cut short, or expands past the model's size")
    return content
