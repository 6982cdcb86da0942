"""Memory for a model's bytes."""

import mmap
from contextlib import suppress

import numpy as np

from peer.protocol.values import Buffer

_OWN_MAPPING_FROM_BYTES = 32 * 2**20


def new_buffer(size_bytes: int) -> memoryview:
    """A large one is given back as soon as it is dropped, and its huge pages fill far faster."""
    if size_bytes < _OWN_MAPPING_FROM_BYTES:
        return np.empty(size_bytes, np.uint8).data
    mapping = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def copy_of(content: Buffer) -> memoryview:
    copy = new_buffer(len(content))
    copy[:] = content
    return copy
