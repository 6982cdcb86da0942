"""One peer's end of a hand-off: from a copy to the payload that travels, and back."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from peer.disk import Disk
from peer.protocol.values import Copy, Journey
from peer.settings import Settings
from peer.wire.delta import Delta
from peer.wire.layout import BadPayloadError, PayloadCheck
from peer.wire.references import Reference, References

WHOLE = b""  # in place of a base's digest


class Label(NamedTuple):
    """What the receiver is told before the payload."""

    journey: Journey
    base_sha256: bytes  # of the weights that the payload is a difference from
    weights_sha256: bytes


class Packet(NamedTuple):
    label: Label
    payload: bytes
    arriving: Copy


class LacksBaseError(Exception):
    """The receiver's reference is missing or differs. The sender tries its next packet."""


class Codec:
    def __init__(
        self, settings: Settings, check: PayloadCheck, delta: Delta, initial: bytes, disk: Disk
    ) -> None:
        self.size_bytes = check.layout.size_bytes
        self._enabled, self._seed = settings.codec == "delta", settings.seed
        self._check, self._delta, self._initial = check, delta, initial
        self._references = References(disk)

    @cached_property
    def _initial_sha256(self) -> bytes:
        return _sha256(self._initial)

    def packets(self, receiver: int, copy: Copy) -> Iterator[Packet]:
        """The ways to send the copy, the smallest first. The last needs nothing of the receiver."""
        journey = copy.journey
        for base_sha256 in self._bases(receiver, journey):
            if (base := self._read(receiver, base_sha256)) is None:
                continue
            coded = self._delta.encode(copy.weights, copy.grain, base, [self._seed, journey.hops])
            if len(coded.payload) < self.size_bytes:
                label = Label(journey, base_sha256, _sha256(coded.weights))
                yield Packet(label, coded.payload, Copy(journey, coded.weights, coded.grain))
        label = Label(journey, WHOLE, _sha256(copy.weights))
        yield Packet(label, copy.weights, Copy(journey, copy.weights))

    def base(self, sender: int, label: Label) -> bytes:
        """The weights that the payload builds on. Raises `LacksBaseError`."""
        if label.base_sha256 == WHOLE:
            return b""
        if (base := self._read(sender, label.base_sha256)) is None:
            raise LacksBaseError
        return base

    def unpack(self, label: Label, payload: bytes, base: bytes) -> Copy:
        """Raises `BadPayloadError` or `LacksBaseError`."""
        copy = Copy(label.journey, payload)
        if base:
            coded = self._delta.decode(payload, base, [self._seed, label.journey.hops])
            copy = Copy(label.journey, coded.weights, coded.grain)
        if _sha256(copy.weights) != label.weights_sha256:
            raise LacksBaseError if base else BadPayloadError("it does not match its digest")
        self._check(copy.weights)
        return copy

    def remember(self, peer: int, label: Label, weights: bytes) -> None:
        """Both ends call this before the receiver stores the copy.

        So a process that is killed at any point leaves the link a common reference, and a resumed
        run codes the same differences as one that never stopped.
        """
        if self._codes(label.journey):
            self._references.add(_reference(peer, label), weights, label.base_sha256)

    def settle(self, peer: int, label: Label) -> None:
        """Both ends call this once the receiver has stored the copy."""
        if self._codes(label.journey):
            self._references.settle(_reference(peer, label))

    def _codes(self, journey: Journey) -> bool:
        """The final model has to be the same everywhere."""
        return self._enabled and not journey.stamp.final

    def _bases(self, receiver: int, journey: Journey) -> list[bytes]:
        if not self._codes(journey):
            return []
        # Not one that an interrupted attempt at this very hop has left.
        held = [r.sha256 for r in self._references.of_link(receiver) if r.hop != journey.hops]
        return [*held, self._initial_sha256]

    def _read(self, peer: int, sha256: bytes) -> bytes | None:
        if sha256 == self._initial_sha256:
            return self._initial
        reference = next((r for r in self._references.of_link(peer) if r.sha256 == sha256), None)
        weights = self._references.read(reference) if reference else None
        return weights if weights and len(weights) == self.size_bytes else None


def _reference(peer: int, label: Label) -> Reference:
    return Reference(peer, label.journey.hops, label.weights_sha256)


def _sha256(weights: bytes) -> bytes:
    return hashlib.sha256(weights).digest()
