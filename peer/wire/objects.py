"""A state dict's entries that are not dense tensors, as JSON in a tensor of bytes, and back."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

OBJECTS = "rwpeer.objects"
_LEAST_ROOM_BYTES, _ROOM_TO_GROW = 2**14, 4


class UnsendableError(Exception):
    pass


def as_tensors(state: Mapping[str, Any], room_bytes: int | None = None) -> dict[str, Tensor]:
    """A payload has a fixed size, so the JSON is padded to `room_bytes`."""
    tensors, objects = {}, {}
    for name, value in state.items():
        if _is_dense(value):
            tensors[name] = value
        else:
            inner: list[Tensor] = []
            objects[name] = _encoded(name, value, inner)
            tensors |= {f"{name}#{place}": tensor for place, tensor in enumerate(inner)}
    if objects:
        text = json.dumps(objects).encode()
        room_bytes = room_bytes or _LEAST_ROOM_BYTES + _ROOM_TO_GROW * len(text)
        if len(text) > room_bytes:
            raise UnsendableError(f"the model's extra state has outgrown its {room_bytes:,} bytes")
        tensors[OBJECTS] = torch.frombuffer(bytearray(text.ljust(room_bytes)), dtype=torch.uint8)
    return tensors


def as_state(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    state: dict[str, Any] = dict(tensors)
    if OBJECTS in state:
        for name, value in json.loads(state.pop(OBJECTS).numpy().tobytes()).items():
            state[name] = _decoded(name, value, state)
    return state


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def _encoded(name: str, value: Any, inner: list[Tensor]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if _is_dense(value):
        inner.append(value)
        return ["tensor", len(inner) - 1]
    if isinstance(value, Tensor) and value.is_sparse and not value.requires_grad:
        whole = value.coalesce()
        return [
            "sparse",
            *_encoded(name, [whole.indices(), whole.values(), [*value.shape]], inner)[1:],
        ]
    if isinstance(value, dict | list | tuple):
        kind = next(kind for kind in (dict, list, tuple) if isinstance(value, kind))
        items = value.items() if isinstance(value, dict) else value
        return [kind.__name__, *(_encoded(name, item, inner) for item in items)]
    raise UnsendableError(f"the model's '{name}' holds a {type(value).__name__} that cannot travel")


def refuse_lazy(state: Mapping[str, Any]) -> None:
    for name, value in state.items():
        if torch.nn.parameter.is_lazy(value):
            raise UnsendableError(f"the model's '{name}' has no shape yet: run it once in model()")


def _decoded(name: str, value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, *items = value
    if kind == "tensor":
        return tensors.pop(f"{name}#{items[0]}")
    items = [_decoded(name, item, tensors) for item in items]
    if kind == "sparse":
        return torch.sparse_coo_tensor(*items, check_invariants=True)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)
