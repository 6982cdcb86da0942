import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.hosts import read_hosts
from orchestrator.topology import build_graph, second_eigenvalue, transition_matrix
from peer.errors import UserError
from peer.protocol.graph import explore
from peer.settings import BUILT_IN_TOPOLOGIES, WALKS, Settings
from tests.test_walks import walk

LOLLIPOP = "0 1\n1 2\n2 0\n2 3\n3 4\n"


@pytest.fixture
def from_edges(tmp_path):
    def build(text, names=None, **settings):
        (tmp_path / "edges.txt").write_bytes(text.encode())
        return build_graph(Settings(topology=str(tmp_path / "edges.txt"), **settings), names)

    return build


def stationary(matrix):
    values, vectors = np.linalg.eig(matrix.T)
    vector = vectors[:, np.argmin(abs(values - 1))].real
    return vector / vector.sum()


@given(st.sampled_from(BUILT_IN_TOPOLOGIES), st.integers(1, 60), st.integers(0, 99))
def test_every_built_in_graph_is_connected_and_visits_all_alike(kind, size, seed):
    size = max(4, size + size % 2) if kind == "expander" else size
    graph = build_graph(Settings(topology=kind, peers=size, seed=seed))
    matrix = transition_matrix(graph)
    assert len(explore(0, graph.successors.__getitem__)) == size
    np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)
    if kind == "expander":
        assert {len(out) for out in graph.successors} == {3}
        assert second_eigenvalue(graph) < 1


@pytest.mark.parametrize(
    ("kind", "successors"),
    [("ring", {1, 19}), ("exponential", {1, 2, 4, 8, 16}), ("chord", {1, 3, 5, 9, 11, 15, 17, 19})],
)
def test_the_graphs_of_twenty(kind, successors):
    graph = build_graph(Settings(topology=kind, peers=20))
    assert graph.rows[0] == dict.fromkeys(successors, 1 / len(successors))


@pytest.mark.parametrize(
    ("kind", "size", "expected"),
    [
        ("ring", 20, 1),
        ("ring", 5, math.cos(math.pi / 5)),
        ("complete", 5, 1 / 4),
        ("exponential", 4, 2**-0.5),
    ],
)
def test_lambda(kind, size, expected):
    assert second_eigenvalue(build_graph(Settings(topology=kind, peers=size))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.2] * 5),
        ({"transition": "uniform"}, [0.2, 0.2, 0.3, 0.2, 0.1]),
        ({"shares": "1,1,2,2,4"}, [0.1, 0.1, 0.2, 0.2, 0.4]),
    ],
)
def test_the_walk_visits_by_the_stationary_distribution(from_edges, settings, expected):
    graph = from_edges(LOLLIPOP, **settings)
    matrix = transition_matrix(graph)
    np.testing.assert_allclose(stationary(matrix), expected)
    assert second_eigenvalue(graph) == pytest.approx(sorted(abs(np.linalg.eigvals(matrix)))[-2])
    for kind in WALKS:
        visits = np.bincount(walk(graph, kind, turns=30_000))
        np.testing.assert_allclose(visits / visits.sum(), expected, atol=0.02, err_msg=kind)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffSource,Target\r\n0,1\r\n1,2\r\n2,0\r\n,\r\n2,3\r\n3,4",
        '# a title\n\n"0";"1"\n1\t2\n2 0 # back\n2 - 3\n3 4 {}\n4 3\n',
        'Site links\n\nnote,to,from\n"old, slow",1.0,0\n,2,1\n,0,2\n,3,2\n,4,3\n',
        "Peer-0 peer-1\npeer-1 PEER-2\npeer-2 0\n2 3\n3 4\n",
    ],
)
def test_an_edge_list_reads_the_same_however_it_is_typed(from_edges, text):
    assert from_edges(text) == from_edges(LOLLIPOP)


def test_an_edge_list_names_hosts_or_counts_them(from_edges):
    hosts = ["pump", "Gate", "roof"]
    assert from_edges("roof PUMP\nroof gate", hosts) == from_edges("2 0\n2 1", hosts)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 1\n2 3", "disconnected: no path leads from peer-0 to peer-2"),
        ("0 1\n1 2 0.5", "line 2: expected two peers"),
        ("0 -> 1", "two-way"),
        ("0 1\n1 1", "line 2: an edge joins '1' to itself"),
        ("0 1\nNaN 1", "line 2: 'NaN' is a name, but other peers are numbers"),
        ("0,1\n#REF!,2", "line 2: a cell holds the error #REF!"),
        ("from,to,weight\n0,1,2", "has a weight column"),
        ("", "lists no edge"),
        ("a ../b", "cannot be a peer's name"),
    ],
)
def test_a_bad_edge_list_is_named(from_edges, text, cause):
    with pytest.raises(UserError, match=cause):
        from_edges(text)


def test_hosts_read_the_same_however_they_are_typed(tmp_path):
    file = tmp_path / "hosts.csv"
    for text in (
        "a x.example:1\nb [::1]:2\n",
        "Our fleet\naddress\tsite\tname\nx.example:1\t\ta\n[::1]:2\tnorth roof\tb\n",
        "\ufeffName;Host;Port\r\na;X.example;1\r\n;;\r\nb;[::1];2",
    ):
        file.write_bytes(text.encode())
        assert read_hosts(file).addresses == {"a": "x.example:1", "b": "[::1]:2"}


@pytest.mark.parametrize(
    "text",
    [
        "a x:1 10.0.0.2:7\nb [2001:DB8:0::5]:2 8\nc y:3\nd localhost:4",
        "name,listen,host,port\na,10.0.0.2:7,x,1\nb,8,[2001:db8::5],2\nc,,y,3\nd,,localhost,4",
    ],
)
def test_a_host_may_listen_elsewhere_than_it_is_known(tmp_path, text):
    (tmp_path / "hosts").write_text(text)
    assert read_hosts(tmp_path / "hosts") == (
        {"a": "x:1", "b": "[2001:db8::5]:2", "c": "y:3", "d": "localhost:4"},
        {"a": "10.0.0.2:7", "b": "[::]:8", "c": "[::]:3", "d": "localhost:4"},
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a x", "line 1: expected `name host:port"),
        ("a 2001:db8::5:7600", "goes in brackets"),
        ("a [1:2]:7600", "no IPv6 address"),
        ("a x:1 y", "'y' is not of the form"),
        ("a x:70000", "port from 1 to 65535"),
        ("a x:1\nA y:1", "line 2: 'a' is listed twice"),
        ("a x:1\nb x:1", "'x:1' is listed twice"),
        ("Operator x:1", "kept for the authority"),
        ("# nobody", "lists no host"),
    ],
)
def test_a_bad_hosts_file_is_named(tmp_path, text, cause):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_hosts(tmp_path / "hosts")
