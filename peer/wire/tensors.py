"""The `none` codec: tensors to one flat buffer of their exact values, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from peer.wire.layout import Layout, Slot


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    slots: dict[str, Slot] = {}
    spans: dict[object, tuple[int, int]] = {}
    end = 0
    # The widest types first, so that every tensor is aligned without padding.
    for name, tensor in sorted(tensors.items(), key=lambda i: (-i[1].itemsize, str(i[1].dtype))):
        memory = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if memory not in spans:
            spans[memory] = (end, end := end + tensor.nbytes)
        dtype = str(tensor.dtype).removeprefix("torch.")
        slots[name] = Slot(name, dtype, tuple(tensor.shape), *spans[memory])
    return Layout(tuple(slots[name] for name in tensors))


def _views(buffer: Tensor, layout: Layout) -> dict[str, Tensor]:
    return {
        slot.name: buffer[slot.start : slot.end].view(getattr(torch, slot.dtype)).view(slot.shape)
        for slot in layout.slots
    }


@torch.no_grad()
def pack(tensors: Mapping[str, Tensor], layout: Layout) -> bytes:
    device = next(iter(tensors.values())).device
    buffer = torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
    for name, view in _views(buffer, layout).items():
        view.copy_(tensors[name])
    return buffer.cpu().numpy().tobytes()


def unpack(payload: bytes, layout: Layout, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """The tensors are views of one new buffer."""
    return _views(torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(device), layout)
