"""A model's state dict, to one buffer and back."""

from torch import nn

from peer.protocol.values import Buffer
from peer.wire.tensors import layout_of, load, pack, unpack


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model, entries = model, model.state_dict(keep_vars=True)
        self.layout = layout_of(entries)
        self.trained = {name for name, tensor in entries.items() if tensor.requires_grad}
        # Otherwise a hook makes some of them, and only `load_state_dict` knows the way back.
        self._is_plain = set(entries.values()) <= {*model.parameters(), *model.buffers()}

    def pack(self) -> Buffer:
        return pack(self._model.state_dict(keep_vars=True), self.layout)

    def load(self, weights: Buffer) -> None:
        if self._is_plain:
            load(weights, self.layout, self._model.state_dict(keep_vars=True))
        else:
            entries = unpack(weights, self.layout)
            self._model.load_state_dict({name: view.clone() for name, view in entries.items()})
