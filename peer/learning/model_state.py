"""A model's state dict, to one buffer and back. Frozen parameters stay out of it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from peer.checksum import checksum
from peer.errors import UserError
from peer.export import load_state
from peer.learning.algorithm import trainable
from peer.protocol.values import Buffer
from peer.store import Frozen
from peer.wire.layout import LUGGAGE
from peer.wire.objects import OBJECTS, UnsendableError, as_state, as_tensors
from peer.wire.tensors import layout_of, load, pack, unpack


def load_starting_weights(model: nn.Module, file: Path) -> None:
    try:
        model.load_state_dict(load_state(file))
    except RuntimeError as error:
        findings = " ".join(str(error).split("\n\t", 1)[-1].split())
        raise UserError(f"The starting weights do not fit the model: {findings:.300}") from None


class ModelState:
    """Raises `UnsendableError`."""

    def __init__(self, model: nn.Module, travelling: Mapping[str, Tensor]) -> None:
        self._model, self._room_bytes = model, None
        self._luggage = {LUGGAGE + name: content for name, content in travelling.items()}
        self._frozen: dict[str, Tensor] = {
            name: value
            for name, value in model.state_dict(keep_vars=True).items()
            if type(value) is nn.Parameter and not value.requires_grad and not value.is_sparse
        }
        entries = self._entries()
        self._room_bytes = len(entries[OBJECTS]) if OBJECTS in entries else None
        self.layout = layout_of(entries)
        if self._frozen:
            self.layout = replace(self.layout, frozen=checksum(*self.frozen()).hex())
        self._shapes = [tensor.shape for tensor in entries.values()]
        self.trained = {name for name, tensor in entries.items() if tensor.requires_grad}
        # Otherwise the model's code makes some, and only `load_state_dict` knows the way back.
        own = {*model.parameters(), *model.buffers(), *travelling.values()}
        self._is_plain = set(entries.values()) <= own
        trained_bytes = sum(weight.nbytes for weight in trainable(model))
        self.models_per_hop = 1 + sum(map(len, travelling.values())) / trained_bytes

    def frozen(self) -> Frozen:
        layout = layout_of(self._frozen)
        return Frozen(layout.json, pack(self._frozen, layout))

    def pack(self) -> Buffer:
        entries = self._entries()
        if [tensor.shape for tensor in entries.values()] != self._shapes:
            known = {(slot.name, slot.shape) for slot in self.layout.slots}
            changes = known ^ {(name, tuple(tensor.shape)) for name, tensor in entries.items()}
            raise UnsendableError(f"the model's '{min(changes)[0]}' has changed its shape")
        return pack(entries, self.layout)

    def load(self, weights: Buffer) -> None:
        if self._is_plain:
            load(weights, self.layout, self._entries())
        else:
            own = self._model.state_dict()  # for the modules' versions, which it carries
            arrived = {name: view.clone() for name, view in unpack(weights, self.layout).items()}
            for name, content in self._luggage.items():
                content.copy_(arrived.pop(name))
            own.update(as_state(arrived))
            self._model.load_state_dict(own)

    @contextmanager
    def frozen_stays(self) -> Iterator[None]:
        """A change to a frozen parameter would never reach the other peers."""
        before = self._frozen_norms()
        yield
        for name, old, new in zip(self._frozen, before, self._frozen_norms(), strict=True):
            if old != new and not math.isnan(old):
                raise UnsendableError(
                    f"the frozen parameter '{name}' has changed: make it a buffer"
                )

    def _frozen_norms(self) -> list[float]:
        if not self._frozen:
            return []
        floats = [t if t.is_floating_point() else t.abs().float() for t in self._frozen.values()]
        return torch.stack([norm.double() for norm in torch._foreach_norm(floats)]).tolist()

    def _entries(self) -> dict[str, Tensor]:
        state = self._model.state_dict(keep_vars=True)
        travelling = {name: value for name, value in state.items() if name not in self._frozen}
        return as_tensors(travelling, self._room_bytes) | self._luggage
