"""A vector that travels beside the weights, as bytes."""

import numpy as np
import torch
from torch import Tensor

from peer.learning.vectors import Flattening


class Exact:
    def __init__(self, like: Tensor) -> None:
        self._dtype, self.content = like.dtype, torch.zeros(like.nbytes, dtype=torch.uint8)

    def unpack(self) -> Tensor:
        return self.content.view(self._dtype).clone()

    def pack(self, vector: Tensor, chance: np.random.Generator) -> None:
        self.content.copy_(vector.contiguous().view(torch.uint8))


class LogQuantized:
    """Of values ≥ 0. Each tensor's least and greatest logarithm, then a symbol for each value.

    Symbol 0 is zero. The others divide that range evenly, and are drawn without bias in the log.
    """

    def __init__(self, weights: Flattening, bits: int) -> None:
        self._sizes, self._bits, self._steps = weights.sizes, bits, 2**bits - 2
        self._ranges_bytes = 8 * len(self._sizes)
        size_bytes = self._ranges_bytes + (bits * sum(self._sizes) + 7) // 8
        self.content = torch.zeros(size_bytes, dtype=torch.uint8)

    def unpack(self) -> Tensor:
        content, count = self.content.numpy(), sum(self._sizes)
        low, high = self._per_value(content[: self._ranges_bytes].view("<f4").reshape(-1, 2))
        planes = np.unpackbits(content[self._ranges_bytes :], count=self._bits * count)
        symbols = (1 << np.arange(self._bits)) @ planes.reshape(self._bits, count)
        values = np.exp(low + (symbols - 1) / self._steps * (high - low))
        return torch.from_numpy(np.where(symbols, values, 0).astype(np.float32))

    def pack(self, vector: Tensor, chance: np.random.Generator) -> None:
        values = vector.cpu().numpy().astype(np.float64)
        if not (values >= 0).all():
            raise ValueError("`moment_bits` needs a v that is neither negative nor NaN")
        logs = np.log(values, where=values > 0, out=np.full_like(values, np.nan))
        parts = [part[~np.isnan(part)] for part in np.split(logs, np.cumsum(self._sizes)[:-1])]
        ranges = np.array([(p.min(), p.max()) if len(p) else (0, 0) for p in parts], "<f4")
        low, high = self._per_value(ranges)
        places = self._steps * (np.nan_to_num(logs) - low) / np.maximum(high - low, 1e-30)
        drawn = np.floor(places + chance.random(len(places))).clip(0, self._steps)
        symbols = np.where(values > 0, drawn + 1, 0).astype(np.uint32)
        planes = (symbols >> np.arange(self._bits, dtype=np.uint32)[:, None]) & 1
        packed = np.concatenate([ranges.view(np.uint8).ravel(), np.packbits(planes)])
        self.content.copy_(torch.from_numpy(packed))

    def _per_value(self, ranges: np.ndarray) -> np.ndarray:
        return np.repeat(ranges.astype(np.float64), self._sizes, axis=0).T
