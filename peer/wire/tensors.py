"""The `none` codec: tensors to one flat buffer of their exact values, and back."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from peer.protocol.values import Buffer
from peer.wire.buffers import new_buffer
from peer.wire.layout import Layout, Slot
from peer.wire.rounding import Processor

# These tensors are only read.
warnings.filterwarnings("ignore", "The given .* is not writable", module=__name__)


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


def pack(tensors: Mapping[str, Tensor], layout: Layout) -> Buffer:
    device = _device_of(tensors)
    if device.type == "cpu":
        flat = _flat(new_buffer(layout.size_bytes))
    else:
        flat = torch.empty(layout.size_bytes, dtype=torch.uint8, device=device)
    _copy(_views(flat, layout), tensors)
    if device.type != "cpu":
        flat = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat)
    return flat.numpy().data


def unpack(payload: Buffer, layout: Layout) -> dict[str, Tensor]:
    """Views of the payload, not to be changed."""
    return _views(_flat(payload), layout)


def load(payload: Buffer, layout: Layout, tensors: Mapping[str, Tensor]) -> None:
    """Into the tensors' own memory. A GPU gets all in one transfer."""
    _copy(tensors, _views(upload(_flat(payload), _device_of(tensors)), layout))


@torch.no_grad()
def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """A GPU copies a whole list in one kernel, but only if all its pairs are of a kind."""
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        kind = target.is_cuda and (target.dtype, target.stride() == source.stride())
        kinds[kind].append((target, source))
    for pairs in kinds.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, so that the CPU need not wait for the GPU."""
    if tensor.device.type != "cpu" or device.type == "cpu":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def processor_on(device: torch.device) -> Processor:
    return Processor(
        torch, lambda array: upload(torch.from_numpy(array), device), lambda t: t.cpu().numpy()
    )


def _device_of(tensors: Mapping[str, Tensor]) -> torch.device:
    """A counter may be on the CPU beside tensors that are not."""
    return next((t.device for t in tensors.values() if not t.is_cpu), torch.device("cpu"))


def _flat(payload: Buffer) -> Tensor:
    return torch.frombuffer(payload, dtype=torch.uint8) if payload else torch.empty(0).byte()


def _views(flat: Tensor, layout: Layout) -> dict[str, Tensor]:
    typed = {
        dtype: flat[:end].view(getattr(torch, dtype)) for dtype, (_, end) in layout.spans.items()
    }
    return {
        slot.name: (words := typed[slot.dtype]).as_strided(
            slot.shape, strides, slot.start // words.itemsize
        )
        for slot, strides in zip(layout.slots, layout.strides, strict=True)
    }


def _copy(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    copy_all(list(targets.values()), [sources[name] for name in targets])
