"""One peer's end of a hand-off: from a copy to the payload that travels, and back."""

from collections.abc import Iterator
from typing import NamedTuple

from peer.checksum import checksum
from peer.disk import Disk
from peer.protocol.values import Buffer, Copy, Journey
from peer.settings import Settings
from peer.wire.buffers import copy_of, new_buffer
from peer.wire.delta import Delta
from peer.wire.layout import BadPayloadError, Layout, PayloadCheck
from peer.wire.references import Reference, References
from peer.wire.rounding import Processor

WHOLE = b""  # in place of a base's checksum


class Label(NamedTuple):
    """What the receiver is told before the payload."""

    journey: Journey
    base_checksum: bytes  # of the weights that the payload is a difference from
    weights_checksum: bytes


class Packet(NamedTuple):
    label: Label
    payload: Buffer
    weights: Buffer  # as they will arrive
    grain: bytes = b""

    @property
    def arriving(self) -> Copy:
        return Copy(self.label.journey, self.weights, self.grain)


class LacksBaseError(Exception):
    """The receiver's reference is missing or differs. The sender tries its next packet."""


class Blueprint:
    """What every peer knows of the model before the walk begins."""

    def __init__(self, layout: Layout, initial: Buffer, processor: Processor | None = None) -> None:
        self.layout, self.initial, self.initial_checksum = layout, initial, checksum(initial)
        self.check = PayloadCheck(layout, initial)
        self.delta = Delta(layout, processor or Processor())


class Codec:
    def __init__(self, settings: Settings, blueprint: Blueprint, disk: Disk) -> None:
        self.size_bytes = blueprint.layout.size_bytes
        self._enabled, self._seed = settings.codec == "delta", settings.seed
        self._blueprint, self._delta = blueprint, blueprint.delta
        self._references = References(disk)

    def packets(self, receiver: int, copy: Copy) -> Iterator[Packet]:
        """The ways to send the copy, the smallest first. The last needs nothing of the receiver."""
        journey = copy.journey
        for base_checksum in self._bases(receiver, journey):
            if (base := self._read(receiver, base_checksum)) is None:
                continue
            coded = self._delta.encode(copy.weights, copy.grain, base, [self._seed, journey.hops])
            if len(coded.payload) < self.size_bytes:
                label = Label(journey, base_checksum, checksum(base))
                yield Packet(label, coded.payload, base, coded.grain)
        yield Packet(Label(journey, WHOLE, checksum(copy.weights)), copy.weights, copy.weights)

    def base(self, sender: int, label: Label) -> memoryview | None:
        """The weights that the payload builds on, if any, for `unpack` to overwrite.

        Raises `LacksBaseError`.
        """
        if label.base_checksum == WHOLE:
            return None
        if (base := self._read(sender, label.base_checksum)) is None:
            raise LacksBaseError
        return base

    def unpack(self, label: Label, payload: Buffer, base: memoryview | None) -> Copy:
        """Raises `BadPayloadError` or `LacksBaseError`."""
        copy = Copy(label.journey, payload)
        if base is not None:
            coded = self._delta.decode(payload, base, [self._seed, label.journey.hops])
            copy = Copy(label.journey, base, coded.grain)
        if checksum(copy.weights) != label.weights_checksum:
            raise LacksBaseError if base else BadPayloadError("it does not match its checksum")
        self._blueprint.check(copy.weights)
        return copy

    def remember(self, peer: int, label: Label, weights: Buffer) -> None:
        """Both ends call this before the receiver stores the copy.

        So a process that is killed at any point leaves the link a common reference, and a resumed
        run codes the same differences as one that never stopped.
        """
        if self.codes(label.journey):
            self._references.add(_reference(peer, label), weights, label.base_checksum)

    def settle(self, peer: int, label: Label) -> None:
        """Both ends call this once the receiver has stored the copy."""
        if self.codes(label.journey):
            self._references.settle(_reference(peer, label))

    def codes(self, journey: Journey) -> bool:
        """The final model has to be the same everywhere."""
        return self._enabled and not journey.stamp.final

    def _bases(self, receiver: int, journey: Journey) -> list[bytes]:
        if not self.codes(journey):
            return []
        # Not one that an interrupted attempt at this very hop has left.
        held = [r.checksum for r in self._references.of_link(receiver) if r.hop != journey.hops]
        return [*held, self._blueprint.initial_checksum]

    def _read(self, peer: int, wanted: bytes) -> memoryview | None:
        if wanted == self._blueprint.initial_checksum:
            return copy_of(self._blueprint.initial)
        reference = next((r for r in self._references.of_link(peer) if r.checksum == wanted), None)
        weights = new_buffer(self.size_bytes)
        return weights if reference and self._references.read_into(reference, weights) else None


def _reference(peer: int, label: Label) -> Reference:
    return Reference(peer, label.journey.hops, label.weights_checksum)
