"""Finds damage at the speed of memory. Strangers are kept out by TLS, not by this."""

import xxhash

from peer.protocol.values import Buffer

CHECKSUM_BYTES = 16


def checksum(*parts: Buffer) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.digest()
