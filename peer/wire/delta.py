"""A model as its difference from a reference that both ends hold. docs/method.md has the format.

The work goes piece by piece, so it stays in the cache, and its memory does not grow with the model.
"""

import math
from collections.abc import Collection, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from peer.protocol.values import Buffer
from peer.wire.layout import BadPayloadError, Layout, Slot
from peer.wire.planes import PlaneReader, PlaneWriter, folded, unfolded
from peer.wire.rounding import Array, Lattice, Processor, TooFarError

PIECE_WORDS = 2**17
_ROUNDED_TYPES = ("float32", "float64")
_STEP = np.dtype("<f4")
# Processors differ in what they do with subnormal numbers, and nothing may overflow.
_FINEST_STEP, _COARSEST_STEP = 1e-25, 1e20
_MAX_RELATIVE_COARSENESS = 1.25
_VALUES_FOR_A_GAIN = 2048
_NUMPY = Processor()


class Coded(NamedTuple):
    payload: Buffer
    grain: bytes  # for the next hop, unless a visit renews it


class _Piece(NamedTuple):
    """Parts of tensors of one type."""

    dtype: np.dtype[np.generic]  # a rounded type, or else unsigned words
    tensors: list[int]
    spans: list[slice]  # in words from the payload's start

    def parts(self, weights: Buffer) -> list[Array]:
        words = np.frombuffer(weights, self.dtype, self.spans[-1].stop)
        return [words[span] for span in self.spans]

    def bits(self, parts: list[Array]) -> list[Array]:
        return [part.view(f"u{self.dtype.itemsize}") for part in parts]

    def usable(self, steps: Array) -> Array:
        return (steps > _FINEST_STEP) & (steps < _COARSEST_STEP) & (self.dtype.kind == "f")


class Delta:
    """A grain is one float32 step per tensor, 0 for one that goes exactly; or empty, for all."""

    def __init__(self, layout: Layout, processor: Processor = _NUMPY) -> None:
        self._processor = processor
        # Tied tensors once, and no empty ones.
        self._slots = sorted(
            {slot.start: slot for slot in layout.slots if slot.end > slot.start}.values(),
            key=lambda slot: slot.start,
        )
        self._pieces = list(_pieces_of(self._slots))

    @np.errstate(all="ignore")
    def grain_after_visit(
        self,
        before: Buffer,
        after: Buffer,
        grain: bytes,
        trained: Collection[str],
        coarseness: float,
    ) -> bytes:
        """Ties the noise that a hop adds to what the visit has changed.

        A small tensor gets finer steps: each of its values matters more, and it costs few bytes.
        """
        sizes = np.array(
            [
                math.prod(s.shape) * (s.name in trained and s.dtype in _ROUNDED_TYPES)
                for s in self._slots
            ],
            np.float64,
        )
        squares, changed = np.zeros((2, len(sizes)))
        for piece in self._pieces:
            for tensor, old, new in zip(
                piece.tensors, piece.parts(before), piece.parts(after), strict=True
            ):
                if sizes[tensor]:
                    change = new - old
                    changed[tensor] += np.count_nonzero(change != 0)
                    squares[tensor] += np.einsum("i,i", change, change)
        typical_size = np.square(sizes).sum() / sizes.sum()
        relative = np.sqrt(sizes / typical_size).clip(max=_MAX_RELATIVE_COARSENESS)
        steps = coarseness * relative * np.sqrt(squares / changed)
        return np.where(changed, steps, self._steps(grain)).astype(_STEP).tobytes()

    @np.errstate(all="ignore")
    def encode(self, weights: Buffer, grain: bytes, base: memoryview, seed: list[int]) -> Coded:
        """Turns `base` into the weights as the receiver will have them."""
        wanted, used, frame = self._steps(grain), self._steps(b""), PlaneWriter()
        for number, piece in enumerate(self._pieces):
            old, new = piece.parts(base), piece.parts(weights)
            steps = np.where(piece.usable(wanted[piece.tensors]), wanted[piece.tensors], 0)
            self._round(frame, old, new, steps, [*seed, number])
            if not steps.all():
                old, new = (piece.bits(list(compress(parts, steps == 0))) for parts in (old, new))
                frame.write_integers(_joined(old) ^ _joined(new), list(map(len, old)))
                for target, source in zip(old, new, strict=True):
                    target[:] = source
            used[piece.tensors] = steps
        return Coded(frame.finish(), _halved(used))

    @np.errstate(all="ignore")
    def decode(self, payload: Buffer, base: memoryview, seed: list[int]) -> Coded:
        """Turns `base` into the weights. Raises `BadPayloadError`."""
        used, frame = self._steps(b""), PlaneReader(payload)
        for number, piece in enumerate(self._pieces):
            parts = piece.parts(base)
            steps = np.frombuffer(frame.read(_STEP.itemsize * len(parts)), _STEP)
            if not (piece.usable(steps) | (steps == 0)).all():
                raise BadPayloadError("the difference has a step out of range")
            if old := list(compress(parts, steps)):
                gains = np.frombuffer(frame.read(_STEP.itemsize * len(old)), _STEP)
                symbols = unfolded(frame.read_integers(sum(map(len, old)), max_width=3))
                _spread(self._lattice(old, steps, gains, [*seed, number]).values(symbols), old)
            if old := piece.bits(list(compress(parts, steps == 0))):
                flips = frame.read_integers(sum(map(len, old)), piece.dtype.itemsize)
                _spread(_joined(old) ^ flips, old)
            used[piece.tensors] = steps
        frame.finish()
        return Coded(payload, _halved(used))

    def _round(
        self,
        frame: PlaneWriter,
        olds: list[Array],
        news: list[Array],
        steps: Array,
        seed: list[int],
    ) -> None:
        """Sets the step to 0 for a part that is too many steps from the reference."""
        while old := list(compress(olds, steps)):
            new, lengths = list(compress(news, steps)), list(map(len, old))
            gains = np.fmin(np.fmax(list(map(_gain, old, new, strict=True)), 0), 2).astype(_STEP)
            try:
                symbols, values = self._lattice(old, steps, gains, seed).round(_joined(new))
            except TooFarError as error:
                steps[np.repeat(np.flatnonzero(steps), lengths)[error.too_far]] = 0
            else:
                frame.write(steps.tobytes() + gains.tobytes())
                frame.write_integers(folded(symbols), lengths)
                return _spread(values, old)
        frame.write(steps.tobytes())

    def _lattice(self, parts: list[Array], steps: Array, gains: Array, seed: list[int]) -> Lattice:
        old, lengths = _joined(parts), list(map(len, parts))
        step, gain = (
            each.astype(old.dtype).repeat(lengths if len(parts) > 1 else 1)
            for each in (steps[steps != 0], gains)
        )
        # NumPy keeps a generator's raw bits the same across versions.
        dither = np.random.PCG64(seed).random_raw(len(old) // 4 + 1).view("<i2")[: len(old)]
        return Lattice(self._processor, old, step, gain, dither)

    def _steps(self, grain: bytes) -> Array:
        return np.frombuffer(grain, _STEP) if grain else np.zeros(len(self._slots), _STEP)


def _pieces_of(slots: list[Slot]) -> Iterator[_Piece]:
    piece = None
    for tensor, slot in enumerate(slots):
        word_bytes = min(8, (slot.end - slot.start) // math.prod(slot.shape))
        dtype = np.dtype(slot.dtype if slot.dtype in _ROUNDED_TYPES else f"<u{word_bytes}")
        for start in range(slot.start // word_bytes, slot.end // word_bytes, PIECE_WORDS):
            span = slice(start, min(start + PIECE_WORDS, slot.end // word_bytes))
            if piece and (piece.dtype != dtype or span.stop - piece.spans[0].start > PIECE_WORDS):
                yield piece
                piece = None
            piece = piece or _Piece(dtype, [], [])
            piece.tensors.append(tensor)
            piece.spans.append(span)
    if piece:
        yield piece


def _gain(old: Array, new: Array) -> np.floating:
    """Weight decay shrinks the old values, so a multiple of them is nearer."""
    some = slice(None, None, len(old) // _VALUES_FOR_A_GAIN | 1)
    gain: np.floating = np.einsum("i,i", old[some], new[some]) / np.einsum(
        "i,i", old[some], old[some]
    )
    return gain


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _spread(values: Array, parts: list[Array]) -> None:
    start = 0
    for part in parts:
        part[:] = values[start : start + len(part)]
        start += len(part)


def _halved(steps: Array) -> bytes:
    """However many peers only relay the model, their noise adds up to a third of one hop's."""
    return (steps / 2).tobytes()
