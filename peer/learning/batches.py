"""From a data set and sample numbers to batches on the device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Subset, TensorDataset, default_collate

from peer.errors import UserError
from peer.learning.loader import Loader
from peer.learning.partition import Indices
from peer.tasks.task import Batch
from peer.wire.tensors import upload

Loaded = Callable[[int], Batch]  # gives a batch of its first so many samples
_MAX_ON_DEVICE_BYTES = 2**31


class Samples:
    """Some samples of a data set. Those of a plain TensorDataset are held on the device."""

    def __init__(
        self,
        loader: Loader,
        indices: Indices,
        collate: Callable[[list[Any]], Batch],
        device: torch.device,
    ) -> None:
        self._loader, self._indices, self._collate, self._device = loader, indices, collate, device

    def __len__(self) -> int:
        return len(self._indices)

    def load(self, batches: Sequence[Indices], seed: int) -> Iterator[Loaded]:
        """`batches` has positions among these samples."""
        if tensors_of(self._loader.dataset) and self._collate is default_collate:
            return (partial(self._gathered, positions) for positions in batches)
        loaded = self._loader.load([self._indices[positions] for positions in batches], seed)
        return (partial(self._collated, samples) for samples in loaded)

    @cached_property
    def _on_device(self) -> list[Tensor]:
        tensors = tensors_of(self._loader.dataset)
        size_bytes = len(self) * sum(tensor[:1].nbytes for tensor in tensors)
        if self._device.type == "cpu" or size_bytes > _MAX_ON_DEVICE_BYTES:
            return []
        return [tensor[self._indices].to(self._device) for tensor in tensors]

    def _gathered(self, positions: Indices, size: int) -> Batch:
        chosen = positions[:size] if self._on_device else self._indices[positions[:size]]
        tensors = self._on_device or tensors_of(self._loader.dataset)
        rows = upload(torch.from_numpy(chosen), tensors[0].device)
        return [upload(tensor.index_select(0, rows), self._device) for tensor in tensors]

    def _collated(self, samples: list[Any], size: int) -> Batch:
        batch = self._collate(samples[:size])
        return batch if self._device.type == "cpu" else tree_map(self._moved, batch)

    def _moved(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return upload(leaf, self._device)
        return leaf.to(self._device) if hasattr(leaf, "to") else leaf


def tensors_of(dataset: Any) -> tuple[Tensor, ...]:
    """None of a subclass, which may transform its samples."""
    return dataset.tensors if type(dataset) is TensorDataset else ()


def labels_of(dataset: Any) -> Indices:
    """Each sample's class, without loading the inputs where the data set allows it."""
    try:
        if type(dataset) is Subset:
            labels = labels_of(dataset.dataset)[np.asarray(dataset.indices)]
        elif type(dataset) is TensorDataset:
            labels = dataset.tensors[1].numpy()
        elif hasattr(dataset, "targets"):
            labels = np.asarray(dataset.targets)
        else:
            labels = np.array([float(dataset[index][1]) for index in range(len(dataset))])
        if labels.ndim == 1 and (labels == np.round(labels)).all():
            return np.asarray(labels, np.int64)
    except LookupError, TypeError, ValueError:
        pass
    raise UserError("This partition needs samples of the form (input, class number).")
