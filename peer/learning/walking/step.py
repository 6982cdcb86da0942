"""What an algorithm's `update` is given. docs/algorithms.md describes it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor

from peer.settings import Settings


class Gradient(Protocol):
    def __call__(self, at: Tensor | None = None) -> Tensor: ...


class Step(SimpleNamespace):
    """It also has each vector of TRAVELS and STAYS, by its name."""

    w: Tensor
    initial_w: Tensor
    gradient: Gradient
    parts: Callable[[Tensor], list[Tensor]]
    updates: int  # of the run, with this one
    own_updates: int  # of this peer, with this one
    peers: int
    settings: Settings
    options: SimpleNamespace

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"s has no '{name}': name it in TRAVELS or STAYS")
