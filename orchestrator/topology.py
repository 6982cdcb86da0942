"""From settings to a graph, and the spectrum of its transition matrix."""

import random
from collections.abc import Sequence
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from orchestrator.edge_list import read_edges
from peer.errors import UserError, suggest
from peer.protocol.graph import Graph
from peer.settings import BUILT_IN_TOPOLOGIES, MAX_PEERS, Settings

DEFAULT_PEERS = 4
MAX_EDGES = 500_000


def build_graph(settings: Settings, names: Sequence[str] | None = None) -> Graph:
    """`names` are those of the hosts file, if there is one."""
    if settings.topology in BUILT_IN_TOPOLOGIES:
        names = names or [f"peer-{i}" for i in range(settings.peers or DEFAULT_PEERS)]
        shape = _built_in(settings.topology, len(names), settings.seed)
    else:
        names, shape = _from_file(Path(settings.topology), names)
    if settings.peers not in (None, len(names)):
        raise UserError(f"peers = {settings.peers}, but the files given name {len(names)} peers.")
    successors = tuple(frozenset(shape[peer]) - {peer} for peer in range(len(names)))
    uniform = Graph(tuple(names), successors, None)
    return Graph(uniform.names, successors, _shares(settings, uniform))


def _built_in(name: str, size: int, seed: int) -> nx.Graph[int]:
    doublings = [2**power for power in range(size.bit_length()) if 2**power < size]
    graph: nx.Graph[int]
    match name:
        case "ring":
            graph = nx.cycle_graph(size)
        case "chord":  # ±1, ±3, ±5, ±9 at 20 peers
            graph = nx.circulant_graph(size, [1] + [d + 1 for d in doublings[1:] if d < size // 2])
        case "exponential":
            graph = nx.empty_graph(size, nx.DiGraph)
            graph.add_edges_from((i, (i + d) % size) for i in range(size) for d in doublings)
        case "complete":
            _check_size(size, size * (size - 1) // 2)
            graph = nx.complete_graph(size)
        case _:
            graph = _expander(size, seed)
    return graph


def _expander(size: int, seed: int) -> nx.Graph[int]:
    if size < 4 or size % 2:
        raise UserError(
            f"An expander of {size} peers cannot exist: a graph in which each has three "
            "neighbours needs an even number of peers, 4 or more."
        )
    generator = random.Random(seed)
    while True:
        graph: nx.Graph[int] = nx.random_regular_graph(3, size, generator.getrandbits(32))
        if nx.is_connected(graph) and not nx.is_bipartite(graph):
            return graph


def _from_file(path: Path, names: Sequence[str] | None) -> tuple[list[str], nx.Graph[int]]:
    if not path.exists():
        raise UserError(
            f"topology = '{path}' is not {', '.join(BUILT_IN_TOPOLOGIES)} or an existing "
            f"edge list.{suggest(path.name, BUILT_IN_TOPOLOGIES)}"
        )
    names, edges = read_edges(path, names)
    _check_size(len(names), len(edges))
    graph: nx.Graph[int] = nx.empty_graph(len(names))
    graph.add_edges_from(edges)
    if not nx.is_connected(graph):
        stranded = min(set(graph) - nx.node_connected_component(graph, 0))
        raise UserError(
            f"The graph in {path} is disconnected: no path leads from {names[0]} "
            f"to {names[stranded]}."
        )
    return names, graph


def _check_size(peers: int, edges: int) -> None:
    if peers > MAX_PEERS or edges > MAX_EDGES:
        raise UserError(
            f"A graph of {peers:,} peers and {edges:,} edges is past the limit of "
            f"{MAX_PEERS:,} peers and {MAX_EDGES:,} edges."
        )


def _shares(settings: Settings, graph: Graph) -> tuple[float, ...] | None:
    if graph.directed and (settings.transition == "metropolis-hastings" or settings.shares):
        raise UserError(
            "Metropolis-Hastings and `shares` need two-way edges, and the "
            f"{settings.topology} graph has one-way ones. Its uniform walk visits all alike."
        )
    if settings.transition == "uniform" and settings.shares:
        raise UserError("`shares` needs transition = 'metropolis-hastings', not 'uniform'.")
    if graph.directed or settings.transition == "uniform":
        return None
    if settings.shares and len(settings.shares) != len(graph):
        raise UserError(f"`shares` has {len(settings.shares)} values for {len(graph)} peers.")
    return settings.shares or (1.0,) * len(graph)


def transition_matrix(graph: Graph) -> NDArray[np.float64]:
    matrix = np.zeros((len(graph), len(graph)))
    for peer, row in enumerate(graph.rows):
        matrix[peer, list(row)] = list(row.values())
    return matrix


def stationary_distribution(graph: Graph) -> NDArray[np.float64]:
    return np.array(graph.weights, np.float64) / float(sum(graph.weights))


def second_eigenvalue(graph: Graph) -> float:
    """λ: the largest modulus among the eigenvalues, the stationary one aside."""
    matrix = transition_matrix(graph)
    if graph.directed:
        moduli = np.abs(np.linalg.eigvals(matrix))
    else:  # a reversible chain is similar to a symmetric matrix, which is far cheaper to solve
        root = np.sqrt(stationary_distribution(graph))
        moduli = np.abs(np.linalg.eigvalsh(root[:, None] * matrix / root))
    return round(float(np.sort(moduli)[-2]), 12) if len(graph) > 1 else 0.0
