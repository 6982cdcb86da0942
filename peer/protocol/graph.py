"""The graph of a network, and its transition matrix."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

Row = dict[int, float]
_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Graph:
    names: tuple[str, ...]
    successors: tuple[frozenset[int], ...]
    # Each peer's weight under Metropolis-Hastings, or None to draw uniformly among successors.
    shares: tuple[float, ...] | None
    removed: frozenset[int] = frozenset()  # they keep their numbers, and have no edges

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(range(len(self))) - self.removed

    @cached_property
    def neighbours(self) -> tuple[frozenset[int], ...]:
        """Edges in either direction: heartbeats and the final model cross them both ways."""
        both_ways = [set(successors) for successors in self.successors]
        for peer, successors in enumerate(self.successors):
            for successor in successors:
                both_ways[successor].add(peer)
        return tuple(map(frozenset, both_ways))

    @cached_property
    def directed(self) -> bool:
        return self.neighbours != self.successors

    @cached_property
    def weights(self) -> tuple[float, ...]:
        """The stationary distribution, unnormalized. Directed graphs have to be regular."""
        return self.shares or tuple(float(len(successors) or 1) for successors in self.successors)

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        if self.shares is None:
            return tuple(uniform_row(out or {peer}) for peer, out in enumerate(self.successors))
        edges = dict(enumerate(self.successors))
        return tuple(metropolis_row(peer, edges, self.shares) for peer in edges)


def uniform_row(peers: Iterable[int]) -> Row:
    ordered = sorted(peers)
    return dict.fromkeys(ordered, 1 / len(ordered))


def metropolis_row(peer: int, edges: Mapping[int, frozenset[int]], weights: Sequence[float]) -> Row:
    """Pᵢⱼ = min(1/dᵢ, πⱼ/(πᵢ dⱼ)) over two-way edges; the rest stays on i."""
    row = {
        other: min(1 / len(edges[peer]), weights[other] / (weights[peer] * len(edges[other])))
        for other in sorted(edges[peer])
    }
    stay = 1 - sum(row.values())
    if stay > _ROUNDING_ERROR:
        row[peer] = stay
    return row


def explore[Vertex](start: Vertex, onward: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """All that can be reached from `start`, itself included, nearest first."""
    found, seen = [start], {start}
    for peer in found:
        for other in onward(peer):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
