"""Which samples of a data set each peer trains on."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def partition(
    spec: str, samples: int, labels: Callable[[], Indices], peers: int, seed: int
) -> list[Indices]:
    """`labels` is called only by the partitions that need them."""
    kind, _, argument = spec.partition(":")
    if kind == "none":
        return [np.arange(samples)] * peers
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(samples)
    if kind == "uniform":
        return np.array_split(shuffled, peers)
    label_of = labels()
    if kind == "similarity":
        at_random, rest = np.split(shuffled, [round(samples * float(argument) / 100)])
        by_label = rest[np.argsort(label_of[rest], kind="stable")]
        # The two splits hand their odd samples to opposite ends, so sizes differ by one at most.
        pieces = [np.array_split(at_random, peers)[::-1], np.array_split(by_label, peers)]
    else:
        pieces = []
        for label in np.unique(label_of):
            members = shuffled[label_of[shuffled] == label]
            shares = generator.dirichlet(np.full(peers, float(argument)))
            cuts = np.round(np.cumsum(shares)[:-1] * len(members)).astype(np.int64)
            pieces.append(np.split(members, cuts))
    return [np.concatenate(own) for own in zip(*pieces, strict=True)]
