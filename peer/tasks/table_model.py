"""The network for a table, and its inputs. It depends on the schema alone."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peer.tasks.cells import Column
from peer.tasks.names import key_of, listed
from peer.tasks.table_schema import TableSchema

_WIDTH, _DROPOUT = 128, 0.1
_LINEAR_UP_TO_DEVIATIONS = 4
# SplitMix64's multipliers, as signed numbers.
_MIXERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def network(schema: TableSchema) -> nn.Module:
    inputs = 2 * len(schema.numeric) + sum(column.bits for column in schema.categorical)
    hidden = [
        layer
        for width in (inputs, _WIDTH)
        for layer in (nn.Linear(width, _WIDTH), nn.SiLU(), nn.Dropout(_DROPOUT))
    ]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, len(schema.classes) or 1))


def mismatch(schema: TableSchema, columns: list[Column]) -> str:
    """Why these columns cannot be read as the schema says, if so. It names no cell."""
    kinds = {key_of(column.name): column.kind for column in columns}
    if lacking := [name for name in schema.columns if key_of(name) not in kinds]:
        return f"its table lacks the column {listed(lacking)}"
    misfits = [c.name for c in schema.numeric if kinds[key_of(c.name)] == "text"]
    if misfits := misfits + [name for name in schema.columns if kinds[key_of(name)] == "dates"]:
        return f"its column {listed(misfits)} holds text or dates, where the model expects none"
    return ""


def cells_of(columns: list[Column]) -> Tensor:
    return torch.from_numpy(np.stack([column.cells for column in columns], axis=1))


class Features:
    """From rows of cells, in one file's order of columns, to the network's inputs."""

    def __init__(self, schema: TableSchema, columns: list[Column]) -> None:
        places = {key_of(column.name): place for place, column in enumerate(columns)}
        bits = [(column, bit) for column in schema.categorical for bit in range(column.bits)]
        constants = [
            torch.tensor([places[key_of(c.name)] for c in schema.numeric], dtype=torch.int64),
            torch.tensor([c.mean for c in schema.numeric], dtype=torch.float64),
            torch.tensor([c.scale for c in schema.numeric], dtype=torch.float64),
            torch.tensor([places[key_of(c.name)] for c, _ in bits], dtype=torch.int64),
            torch.tensor([bit for _, bit in bits], dtype=torch.int64),
            torch.tensor([2 / c.bits**0.5 for c, _ in bits]),
        ]
        self._constants_on = cache(lambda device: [each.to(device) for each in constants])

    def __call__(self, cells: Tensor) -> Tensor:
        """A number is scaled and has a flag for being missing. A category is its hash's bits."""
        numeric, means, scales, categorical, bits, sizes = self._constants_on(cells.device)
        numbers = (cells[:, numeric].view(torch.float64) - means) / scales
        softened = _LINEAR_UP_TO_DEVIATIONS * (numbers / _LINEAR_UP_TO_DEVIATIONS).asinh()
        for mixer in _MIXERS:  # a number's own bits are mostly zeros
            cells = (cells ^ (cells >> 32 & 0xFFFF_FFFF)) * mixer
        signs = 2 * ((cells ^ (cells >> 32 & 0xFFFF_FFFF))[:, categorical] >> bits & 1) - 1
        return torch.cat([softened.nan_to_num(0, 0, 0).float(), numbers.isnan(), signs * sizes], 1)


def squared_error(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]).float().squeeze(1), batch[1])
