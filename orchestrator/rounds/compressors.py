"""Top-k, stochastic quantization and PowerSGD. Sizes are those of fixed-width encodings."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.rounds.cohort import SERVER, Cohort, mean


class Compressed(NamedTuple):
    vectors: list[Tensor]  # as the receiver has them
    size_bytes: int  # from each sender
    back_bytes: int = 0  # to each sender, where the receiver has a part in it


def compress(
    cohort: Cohort, vectors: Mapping[int, Tensor], weights: Sequence[float] | None = None
) -> Compressed:
    """By sender. PowerSGD compresses their mean under `weights`; the others, each by itself."""
    kind, _, argument = cohort.settings.compressor.partition(":")
    given, size_bytes = list(vectors.values()), cohort.initial.w.nbytes
    count, width_bytes = len(given[0]), given[0].itemsize
    if kind == "top-k":
        kept = math.ceil(float(argument) * count)
        size_bytes = kept * width_bytes + math.ceil(kept * (count - 1).bit_length() / 8)
        given = [_top_k(vector, kept) for vector in given]
    elif kind == "quantize":
        parts, bits = cohort.vectors.weights.parts, int(argument)
        size_bytes = width_bytes * len(cohort.vectors.weights.sizes) + math.ceil(bits * count / 8)
        chances = (cohort.chance(sender, cohort.account.jobs[sender], 2) for sender in vectors)
        given = [
            torch.cat([_quantized(part.flatten(), bits, chance) for part in parts(vector)])
            for vector, chance in zip(given, chances, strict=True)
        ]
    elif kind == "powersgd":
        return _low_rank(cohort, vectors, weights, int(argument))
    return Compressed(given, size_bytes)


def uploaded(
    cohort: Cohort,
    vectors: Mapping[int, Tensor],
    weights: Sequence[float] | None = None,
    exact_vectors: int = 0,
) -> Tensor:
    """Their mean, as the server gets it. What compression leaves out goes with the next upload.

    `exact_vectors` more are in the same message.
    """
    is_lossy = cohort.settings.compressor != "none"
    if is_lossy:
        vectors = {client: cohort.kept("error", client).add_(u) for client, u in vectors.items()}
    compressed = compress(cohort, vectors, weights)
    received = mean(compressed.vectors, weights)
    for (client, error), sent in zip(vectors.items(), compressed.vectors, strict=True):
        cohort.send(client, exact_vectors, compressed.size_bytes)
        if compressed.back_bytes:
            cohort.send(SERVER, size_bytes=compressed.back_bytes)
        if is_lossy:
            error.sub_(sent)
    return received


def _top_k(vector: Tensor, kept: int) -> Tensor:
    places = vector.abs().topk(kept, sorted=False).indices
    return torch.zeros_like(vector).index_copy_(0, places, vector[places])


def _quantized(part: Tensor, bits: int, chance: np.random.Generator) -> Tensor:
    """Even levels up to the largest magnitude, drawn without bias, then scaled to fit best.

    Unscaled, few bits may leave an error larger than the vector, and its feedback diverges.
    """
    if not part.any():
        return part.clone()
    noise = torch.from_numpy(chance.random(len(part), np.float32)).to(part)
    levels = torch.floor(part * ((2 ** (bits - 1) - 1) / part.abs().max()) + noise)
    return levels * (levels.dot(part) / levels.dot(levels))


def _low_rank(
    cohort: Cohort, vectors: Mapping[int, Tensor], weights: Sequence[float] | None, rank: int
) -> Compressed:
    """A tensor that two factors would not shrink goes exactly."""
    is_alone = len(vectors) == 1
    owner = min(vectors) if is_alone else SERVER
    results = [vector.clone() for vector in vectors.values()]
    parts, values, back_values = cohort.vectors.weights.parts, 0, 0
    for number, tensors in enumerate(zip(*map(parts, results), strict=True)):
        rows = len(tensors[0]) if tensors[0].dim() > 1 else 1
        columns = tensors[0].numel() // max(1, rows)
        if rank * (rows + columns) >= rows * columns:
            values += rows * columns
            continue
        m = mean(tensors, weights).view(rows, columns)
        first = np.random.default_rng([cohort.settings.seed, number]).normal(size=(columns, rank))
        q = cohort.kept(f"q{number}", owner, torch.from_numpy(first).to(m))
        p = torch.linalg.qr(m @ q).Q
        q.copy_(m.T @ p)
        for tensor in tensors:
            tensor.copy_((p @ q.T).view_as(tensor))
        values += rank * (rows + columns)
        back_values += 0 if is_alone else rank * (rows + columns)
    return Compressed(results, values * results[0].itemsize, back_values * results[0].itemsize)
