"""Memory for a model's bytes."""

import numpy as np

from peer.protocol.values import Buffer


def new_buffer(size_bytes: int) -> memoryview:
    """Not zeroed, and on huge pages if large: filling a bytearray takes up to ten times as long."""
    return np.empty(size_bytes, np.uint8).data


def copy_of(content: Buffer) -> memoryview:
    return np.frombuffer(content, np.uint8).copy().data
