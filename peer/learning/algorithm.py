"""What an algorithm is given, and what it has to provide."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from peer.learning.batches import Loaded
from peer.learning.partition import Indices
from peer.protocol.events import Visit
from peer.tasks.task import Batch
from peer.wire.tensors import upload

LocalState = dict[str, Tensor]
Update = Callable[..., Tensor]  # from batches and tensors to the loss


class Repeating(Protocol):
    def __call__(
        self, update: Update, memory: Sequence[Tensor], kind: Hashable
    ) -> AbstractContextManager[Update]:
        """Gives the function to call in the update's place, which a GPU may replay.

        So whatever differs between calls or visits has to be an argument, or one of the model's or
        `memory`'s tensors, changed in place. Updates of one `kind` run the same code.
        """


class Site(NamedTuple):
    """The peer that is being visited. The model is loaded, and in training mode."""

    peer: int
    samples: int
    batch_size: int
    load: Callable[[Sequence[Indices]], Iterator[Loaded]]  # reads ahead, and prepares for training
    loss: Callable[[Batch], Tensor]  # in the training precision
    device: torch.device
    precision: torch.dtype
    repeating: Repeating
    # To be called after each update, with its loss and how many batches' gradients it took.
    report: Callable[[Tensor, float], None]

    def batch(self, positions: Indices) -> Batch:
        return next(self.load([positions]))(len(positions))

    def random_positions(self, chance: np.random.Generator) -> Indices:
        return chance.choice(self.samples, self.batch_size, replace=False)

    def table(self, rows: Sequence[Sequence[float]]) -> Tensor:
        """Numbers for each update of the visit, on the device."""
        return upload(torch.tensor(rows, dtype=torch.float32), self.device)


class Algorithm(Protocol):
    """Built once, from the initial model and the settings."""

    travelling: dict[str, Tensor]  # bytes that go with the weights, to be changed in place

    def initial_state(self, site: Site) -> LocalState:
        """What stays with a peer. Its names, types and shapes are the same on every call."""

    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        """Updates the model and the state. Returns the journey's new `gradient_norm`."""


def trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def zeros_for(weight: Tensor) -> Tensor:
    """Optimizer state in half precision would underflow."""
    return torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))


def mean_squares(v: list[Tensor], g: list[Tensor], decay: float, filled: Tensor) -> list[Tensor]:
    """Takes g² into the moving average v. Returns a copy without its bias towards 0.

    `filled` is 1 − decay^updates.
    """
    torch._foreach_mul_(v, decay)
    torch._foreach_addcmul_(v, g, g, value=1 - decay)
    return list(torch._foreach_div(v, filled))
