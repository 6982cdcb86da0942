"""Keeps a convolutional network's activations in oneDNN's blocked layout, whatever its code.

Only on such tensors does torch use oneDNN's BatchNorm, ReLU and sums, which in bfloat16 take a
quarter of the time of its own. Every other function gets an ordinary copy.
"""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LEAST_NORMALIZED_PER_WEIGHT, _LEAST_NORMALIZED_PER_LAYER = 8, 100_000
_RELUS: set[object] = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_SUMS: set[object] = {torch.add, Tensor.add, Tensor.add_}
_QUERIES: set[object] = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_DATA = getattr(Tensor, "data").__get__  # noqa: B009


class NotBlockableError(BaseException):
    """The pass did to a copy what was meant for the original. No handler in it may hide that."""


class Blocked(TorchFunctionMode):
    """To surround one forward pass under bfloat16 autocast."""

    def __init__(self) -> None:
        self._versions: list[tuple[Tensor, int]] = []  # of tensors that must not change any more
        self._normalized = self._copied = 0  # counts of values
        self._least_for_weights = self._least_for_layers = 0

    @property
    def pays(self) -> bool:
        """Wide convolutions are faster channels-last, and on small layers Python takes the time."""
        return self._normalized > max(self._copied, self._least_for_weights, self._least_for_layers)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and (output := self._convolved(*args, **kwargs)) is not None:
            return output
        if func in _QUERIES or func in _RELUS:
            return func(*args, **kwargs)
        if func in _SUMS and not kwargs and _is_blocked(args[0]) and _are_alike(*args):
            return func(args[0], self._blocked(args[1]))
        if func is F.batch_norm and _is_blocked(args[0]) and _has_kernel(*args, **kwargs):
            self._normalized += args[0].numel()
            self._least_for_layers += _LEAST_NORMALIZED_PER_LAYER
            return func(*args, **kwargs)
        if any(map(_is_blocked, tree_leaves((args, kwargs)))):
            return self._on_copies(func, args, kwargs)
        return func(*args, **kwargs)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        if any(tensor._version != version for tensor, version in self._versions) and not error:
            raise NotBlockableError

    def _convolved(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        autocast = torch.is_autocast_enabled("cpu") and weight.dtype == torch.float32
        if not autocast or input.dim() != 4 or isinstance(padding, str) or weight.is_mkldnn:
            return None
        self._least_for_weights += _LEAST_NORMALIZED_PER_WEIGHT * weight.numel()
        return torch.mkldnn_convolution(
            self._blocked(input),
            weight.bfloat16(),
            None if bias is None else bias.bfloat16(),
            *map(_pair, (padding, stride, dilation)),  # type: ignore[call-arg]
            groups,
        )

    def _blocked(self, tensor: Tensor) -> Tensor:
        if tensor.is_mkldnn:
            return tensor
        self._copied += tensor.numel()
        return tensor.bfloat16().contiguous().to_mkldnn()

    def _on_copies(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        copies: list[tuple[Tensor, Tensor]] = []

        def copied(original: Tensor) -> Tensor:
            copies.append((original, copy := original.to_dense()))
            self._versions.append((copy, copy._version))
            self._copied += copy.numel()
            return copy

        args, kwargs = tree_map_only(_is_blocked, copied, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        # Called for its effect, as `register_hook` is, or for changes that no version counts.
        if not outputs or func == _DATA:
            raise NotBlockableError
        storages = {
            output.untyped_storage() for output in outputs if output.layout == torch.strided
        }
        for original, copy in copies:
            if copy.untyped_storage() in storages:
                self._versions.append((original, original._version))
        return result


def _is_blocked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_mkldnn


def _are_alike(first: Tensor, second: Any = None, *further: Any) -> bool:
    kind = (first.shape, first.dtype)
    return not further and isinstance(second, Tensor) and (second.shape, second.dtype) == kind


def _has_kernel(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    *_: Any,
    **__: Any,
) -> bool:
    """oneDNN's BatchNorm needs all its parts, and has no gradient with stored statistics."""
    parts = (running_mean, running_var, weight, bias)
    whole = all(part is not None and part.dtype == torch.float32 for part in parts)
    return whole and (training or not torch.is_grad_enabled())
