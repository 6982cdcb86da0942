"""From a data set and sample numbers to a batch on the device."""

from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from peer.errors import UserError
from peer.learning.partition import Indices
from peer.tasks.task import Batch
from peer.wire.tensors import upload


class Samples:
    """Some samples of a data set. Those of a plain TensorDataset are held on the device."""

    def __init__(self, dataset: Dataset[Any], indices: Indices, device: torch.device) -> None:
        self._dataset, self._indices, self._device = dataset, indices, device
        # A subclass may transform its samples.
        self._tensors = dataset.tensors if type(dataset) is TensorDataset else None
        if self._tensors and device.type != "cpu":
            self.let_go_of_the_rest()

    def let_go_of_the_rest(self) -> None:
        if self._tensors:
            self._tensors = tuple(t[self._indices].to(self._device) for t in self._tensors)
            self._dataset, self._indices = TensorDataset(*self._tensors), np.arange(len(self))

    def __len__(self) -> int:
        return len(self._indices)

    def batch(self, positions: Indices) -> Batch:
        indices = self._indices[positions]
        if self._tensors:
            chosen = upload(torch.from_numpy(indices), self._device)
            return [tensor.index_select(0, chosen) for tensor in self._tensors]
        batch = default_collate([self._dataset[index] for index in indices.tolist()])
        return tree_map_only(torch.Tensor, lambda tensor: upload(tensor, self._device), batch)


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
    except (LookupError, TypeError, ValueError):
        pass
    raise UserError("This partition needs samples of the form (input, class number).")
