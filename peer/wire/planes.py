"""Integers as planes of bytes, in one zstd frame that is written and read piece by piece."""

import numpy as np
import zstandard

from peer.protocol.values import Buffer
from peer.wire.layout import BadPayloadError
from peer.wire.rounding import Array

_OWN_CODE_FROM_VALUES = 1024
# Little more than Huffman codes: a search for repeats would be slow, and find only runs of zeros.
_CODER = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class PlaneWriter:
    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(compression_params=_CODER).compressobj()
        self._frame = bytearray()

    def write(self, content: Buffer) -> None:
        self._frame += self._compressor.compress(content)

    def write_integers(self, unsigned: Array, lengths: list[int]) -> None:
        """`lengths` divide them into runs. Each long run gets a code that suits its values."""
        width = (int(unsigned.max()).bit_length() + 7) // 8
        self.write(bytes([width]))
        for plane in _planes(unsigned)[:width]:
            content, written, start = np.ascontiguousarray(plane).data, 0, 0
            for length in lengths:
                if length >= _OWN_CODE_FROM_VALUES:
                    self.write(content[written:start])
                    self._frame += self._compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
                    written = start
                start += length
            self.write(content[written:])

    def finish(self) -> memoryview:
        self._frame += self._compressor.flush()
        return memoryview(self._frame)


class PlaneReader:
    """Raises `BadPayloadError`, and expands no more than is asked for."""

    def __init__(self, frame: Buffer) -> None:
        expander = zstandard.ZstdDecompressor(max_window_size=2**_CODER.window_log)
        self._content = expander.stream_reader(frame)

    def read(self, size_bytes: int) -> bytes:
        if len(content := self._read_up_to(size_bytes)) < size_bytes:
            raise BadPayloadError("the difference is cut short")
        return content

    def read_integers(self, count: int, max_width: int) -> Array:
        """In the narrowest unsigned type."""
        if (width := self.read(1)[0]) > max_width:
            raise BadPayloadError("the difference is malformed")
        unsigned = np.zeros(count, np.min_scalar_type(256**width - 1))
        for plane in _planes(unsigned)[:width]:
            plane[:] = np.frombuffer(self.read(count), np.uint8)
        return unsigned

    def finish(self) -> None:
        if self._read_up_to(1):
            raise BadPayloadError("the difference expands past the model's tensors")

    def _read_up_to(self, size_bytes: int) -> bytes:
        try:
            return self._content.read(size_bytes)
        except zstandard.ZstdError as error:
            raise BadPayloadError(f"the difference does not expand: {error}") from None


def folded(signed: Array) -> Array:
    """0, −1, 1, −2, ... become 0, 1, 2, 3, ..."""
    bits: Array = (signed + signed) ^ (signed >> (8 * signed.itemsize - 1))
    return bits.view(f"u{signed.itemsize}")


def unfolded(unsigned: Array) -> Array:
    bits: Array = (unsigned >> 1) ^ -(unsigned & 1)
    return bits.view(f"i{unsigned.itemsize}")


def _planes(unsigned: Array) -> Array:
    """A view with all the lowest bytes in its first row."""
    return unsigned.view(np.uint8).reshape(len(unsigned), -1).T
