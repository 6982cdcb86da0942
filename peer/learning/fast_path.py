"""The fastest precision, layout and thread count that a model's code can bear."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from peer.learning.algorithm import trainable
from peer.learning.blocked import Blocked, NotBlockableError
from peer.learning.hardware import Hardware
from peer.learning.sam import gradients

# Weights and activations. Below it more threads gain nothing, and on a busy host they cost dearly.
_LEAST_VALUES_FOR_THREADS = 10**6


class FastPath(NamedTuple):
    device: torch.device
    threads: int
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

    def attempt[Result](self, work: Callable[[FastPath], Result]) -> Result:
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
            with _output_sizes() as sizes, path.forward() as blocked:
                value = loss()
            if blocked is None or blocked.pays:
                gradients(value, trainable(model))
                is_small = (
                    sum(sizes) + sum(w.numel() for w in model.parameters())
                    < _LEAST_VALUES_FOR_THREADS
                )
                return (
                    path._replace(threads=1)
                    if is_small and not hardware.threads_are_given
                    else path
                )
        except torch.OutOfMemoryError:
            raise
        except NotBlockableError:
            pass
        except Exception as error:
            failure = error
    raise failure


@contextmanager
def _output_sizes() -> Iterator[list[int]]:
    sizes: list[int] = []

    def note(module: nn.Module, inputs: object, outputs: object) -> None:
        sizes.extend(leaf.numel() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))

    with nn.modules.module.register_module_forward_hook(note):
        yield sizes


def _candidates(hardware: Hardware, model: nn.Module) -> Iterator[FastPath]:
    device = hardware.device
    may_block = device.type == "cpu" and platform.machine() == "x86_64"
    may_block &= any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    for precision in hardware.precisions:
        if may_block and precision == torch.bfloat16:
            yield FastPath(device, hardware.threads, precision, "blocked")
        yield FastPath(device, hardware.threads, precision, "channels-last")
        yield FastPath(device, hardware.threads, precision, "plain")


def _strides(weight: Tensor, order: torch.memory_format) -> tuple[int, ...]:
    """`is_contiguous` cannot tell the orders apart where there is one input channel."""
    return torch.empty(weight.shape, device="meta", memory_format=order).stride()
