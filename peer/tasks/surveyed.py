"""A built-in task whose model depends on what all hosts hold: `table` and `images`."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset


class Surveyed(Protocol):
    """One host's data. Descriptions and schemas are JSON, and are checked as they are read."""

    remark: str  # on data that cannot be used

    @property
    def train(self) -> Dataset[Any]: ...
    @property
    def test(self) -> Dataset[Any] | None: ...
    def describe(self) -> bytes: ...
    def pool(self, descriptions: list[bytes]) -> bytes: ...
    def schema(self, pooled: bytes) -> bytes: ...

    def mismatch(self, schema: bytes) -> str:
        """Why this host's data cannot be read as the schema says, or nothing."""

    def functions(self, schema: bytes) -> SimpleNamespace:
        """Those of a task file, but for the data."""


def renumbering(numbers: list[int]) -> Callable[[Tensor], Tensor]:
    """From a host's own class numbers to the agreed ones."""
    table_on = cache(lambda device: torch.tensor(numbers, device=device))
    return lambda own: table_on(own.device)[own]
