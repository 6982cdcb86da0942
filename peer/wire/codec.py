"""One peer's end of a hand-off: from a copy to the payload that travels, and back."""

from collections.abc import Callable, Iterator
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
    schema_checksum: bytes


class Packet(NamedTuple):
    label: Label
    payload: Buffer
    weights: Buffer  # as they will arrive
    grain: bytes
    schema: bytes

    @property
    def arriving(self) -> Copy:
        return Copy(self.label.journey, self.weights, self.grain, self.schema)


class LacksBaseError(Exception):
    """The receiver's reference is missing or differs. The sender tries its next packet."""


class Blueprint:
    """What every peer knows of the model before the walk begins."""

    def __init__(self, layout: Layout, initial: Buffer, processor: Processor | None = None) -> None:
        self.layout, self.initial, self.initial_checksum = layout, initial, checksum(initial)
        self.check = PayloadCheck(layout, initial)
        self.delta = Delta(layout, processor or Processor())


class Codec:
    def __init__(
        self, settings: Settings, blueprint: Blueprint, disk: Disk, schema: bytes = b""
    ) -> None:
        self.layout, self.size_bytes = blueprint.layout, blueprint.layout.size_bytes
        self._schema = schema
        self.schema_checksum = schema and checksum(schema, self.layout.json)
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
                label = Label(journey, base_checksum, checksum(base), self.schema_checksum)
                yield Packet(label, coded.payload, base, coded.grain, self._schema)
        label = Label(journey, WHOLE, checksum(copy.weights), self.schema_checksum)
        yield Packet(label, copy.weights, copy.weights, b"", self._schema)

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
        copy = Copy(label.journey, payload, b"", self._schema)
        if base is not None:
            coded = self._delta.decode(payload, base, [self._seed, label.journey.hops])
            copy = copy._replace(weights=base, grain=coded.grain)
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


class Codecs:
    """One for each schema that this peer has met."""

    def __init__(
        self, settings: Settings, blueprint: Callable[[bytes], Blueprint], disk: Disk
    ) -> None:
        self._settings, self._blueprint, self._disk = settings, blueprint, disk
        self._codecs: dict[bytes, Codec] = {}

    def of(self, schema: bytes) -> Codec:
        """A new schema may mean building a model."""
        if schema not in self._codecs:
            self._codecs[schema] = Codec(
                self._settings, self._blueprint(schema), self._disk, schema
            )
        return self._codecs[schema]

    def find(self, schema_checksum: bytes) -> Codec | None:
        return next(
            (c for c in [*self._codecs.values()] if c.schema_checksum == schema_checksum), None
        )


def _reference(peer: int, label: Label) -> Reference:
    return Reference(peer, label.journey.hops, label.weights_checksum)
