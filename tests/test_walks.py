import itertools

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.topology import build_graph
from peer.protocol.graph import Graph
from peer.protocol.values import Journey
from peer.protocol.walks import next_peer, non_backtracking
from peer.settings import WALKS, Settings


def walk(graph, kind, turns, barren=()):
    rules, journey, path = Settings(walk=kind).rules, Journey.start(len(graph)), [0]
    while len(path) < turns:
        me = path[-1]
        journey = journey.after_visit(me, 0 if me in barren else 5)
        path.append(next_peer(rules, graph.rows[me], me, graph.weights, journey))
        if path[-1] != me:
            journey = journey.after_hop(me)
    return path


@given(st.lists(st.floats(0.1, 10), min_size=2, max_size=7), st.integers(0, 999))
def test_the_non_backtracking_walk_keeps_the_shares_exactly(shares, seed):
    size = len(shares)
    shape = nx.compose(
        nx.random_labeled_tree(size, seed=seed), nx.gnp_random_graph(size, 0.3, seed)
    )
    graph = Graph(("",) * size, tuple(frozenset(shape[p]) for p in range(size)), tuple(shares))
    # The walk's state is (previous, current), and this distribution has the shares as its margin.
    mass = np.zeros((size, size))
    for me, row in enumerate(graph.rows):
        for other in shape[me]:
            mass[other, me] = shares[me] * row[other] / (1 - row.get(me, 0))
    after = np.zeros_like(mass)
    for previous, me in zip(*mass.nonzero(), strict=True):
        for peer, p in non_backtracking(graph.rows[me], me, previous).items():
            after[(previous, me) if peer == me else (me, peer)] += p * mass[previous, me]
    np.testing.assert_allclose(mass.sum(0), shares)
    np.testing.assert_allclose(after, mass, atol=1e-9)


@pytest.mark.parametrize("topology", ["ring", "expander", "chord", "complete", "exponential"])
def test_on_a_regular_graph_it_never_steps_back(topology):
    path = walk(build_graph(Settings(topology=topology, peers=20)), "non-backtracking", 10_000)
    assert all(a != c for a, c in zip(path, path[2:], strict=False))
    np.testing.assert_allclose(np.bincount(path), 500, rtol=0.2)


def test_the_self_repellent_walk_evens_out_the_visits_sooner():
    ring = build_graph(Settings(peers=20))
    spread = {kind: np.bincount(walk(ring, kind, 1000)).std() for kind in WALKS}
    assert spread["non-backtracking"] == 0
    assert spread["self-repellent"] < spread["markov"] / 3


@pytest.mark.parametrize("kind", WALKS)
def test_peers_without_data_do_not_trap_the_walk(kind):
    path = walk(build_graph(Settings(peers=6)), kind, 6000, barren={2, 3})
    np.testing.assert_allclose(np.bincount(path), 1000, rtol=0.2)
    assert all(abs(a - b) in (1, 5) for a, b in itertools.pairwise(path))
