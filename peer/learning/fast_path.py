"""The fastest precision and layout that a model's code can bear."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from peer.learning.algorithm import trainable
from peer.learning.blocked import Blocked, NotBlockableError
from peer.learning.hardware import Hardware
from peer.learning.sam import gradients

Result = TypeVar("Result")


class FastPath(NamedTuple):
    device: torch.device
    precision: torch.dtype = torch.float32
    layout: Literal["blocked", "channels-last", "plain"] = "plain"

    def lay_out(self, model: nn.Module) -> None:
        order = torch.channels_last if self.layout == "channels-last" else torch.contiguous_format
        for weight in model.parameters():
            if weight.dim() == 4 and weight.stride() != _strides(weight, order):
                weight.data = torch.empty_like(weight, memory_format=order).copy_(weight)

    @contextmanager
    def forward(self) -> Iterator[Blocked | None]:
        """To surround one forward pass."""
        with (
            torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16),
            Blocked() if self.layout == "blocked" else nullcontext() as blocked,
        ):
            yield blocked

    def attempt(self, work: Callable[["FastPath"], Result]) -> Result:
        """A model may do on some batches what the blocked layout cannot. The work starts over."""
        try:
            return work(self)
        except NotBlockableError:
            return work(self._replace(layout="plain"))


def choose_fast_path(hardware: Hardware, model: nn.Module, loss: Callable[[], Tensor]) -> FastPath:
    """By trying, never by timing: every process has to choose alike.

    `x.view(len(x), -1)` after a convolution, for one, refuses channels-last.
    """
    for path in _candidates(hardware, model):
        path.lay_out(model)
        try:
            with path.forward() as blocked:
                value = loss()
            if blocked is None or blocked.pays:
                gradients(value, trainable(model))
                return path
        except torch.OutOfMemoryError:
            raise
        except NotBlockableError:
            pass
        except Exception as error:
            failure = error
    raise failure


def _candidates(hardware: Hardware, model: nn.Module) -> Iterator[FastPath]:
    device = hardware.device
    may_block = device.type == "cpu" and platform.machine() == "x86_64"
    may_block &= any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    for precision in hardware.precisions:
        if may_block and precision == torch.bfloat16:
            yield FastPath(device, precision, "blocked")
        yield FastPath(device, precision, "channels-last")
        yield FastPath(device, precision, "plain")


def _strides(weight: Tensor, order: torch.memory_format) -> tuple[int, ...]:
    """`is_contiguous` cannot tell the orders apart where there is one input channel."""
    return torch.empty(weight.shape, device="meta", memory_format=order).stride()
