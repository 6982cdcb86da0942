"""The graph, with a member more or less."""

import itertools
import random
from collections.abc import Sequence

from orchestrator.topology import build_graph
from peer.charter import Charter, Member
from peer.errors import UserError
from peer.protocol.graph import explore
from peer.settings import Settings

Edges = dict[str, set[str]]
_OF_ANY_SIZE = ("ring", "exponential", "chord", "complete")


def edges_of(members: Sequence[Member]) -> Edges:
    names = {member.name for member in members}
    return {member.name: names.intersection(member.sends_to) for member in members}


def with_member(charter: Charter, new: Member, neighbours: Sequence[str]) -> tuple[Member, ...]:
    everyone = {member.name: member for member in (*charter.members, new)}  # each at its old place
    edges = _edges_with(charter, new.name, neighbours)
    return members_on(edges, list(everyone.values()), charter.settings)


def without_member(charter: Charter, name: str) -> tuple[tuple[Member, ...], tuple[Member, ...]]:
    """While it leaves, with its own edges and those that close the gap; and once it has left."""
    before, after = edges_of(charter.staying), _edges_without(charter, name)
    both = {other: after[other] | (before[other] & {name}) for other in after}
    both[name] = before.get(name, set())
    members = [
        member.model_copy(update={"standing": "leaving"}) if member.name == name else member
        for member in charter.members
    ]
    return members_on(both, members, charter.settings), members_on(after, members, charter.settings)


def _edges_with(charter: Charter, name: str, neighbours: Sequence[str]) -> Edges:
    """A built-in shape is kept. Otherwise the newcomer joins those with the fewest edges."""
    edges = edges_of(charter.staying)
    if not neighbours and _has_its_shape(charter):
        names = [n for n in dict.fromkeys([*charter.graph.names, name]) if n in {*edges, name}]
        return _shape(charter, names)
    if _is_directed(edges):
        raise UserError("A graph with one-way edges keeps its shape, so it takes no --neighbours.")
    if not neighbours:
        shuffled = random.Random(name).sample(list(edges), len(edges))
        count = 3 if charter.settings.topology == "expander" else 2
        neighbours = sorted(shuffled, key=lambda other: len(edges[other]))[:count]
    edges[name] = set()
    for other in neighbours:
        _join(edges, name, other)
    return edges


def _edges_without(charter: Charter, name: str) -> Edges:
    """A built-in shape is kept. Otherwise the gap is closed where the graph would fall apart."""
    edges = edges_of([member for member in charter.staying if member.name != name])
    if _has_its_shape(charter):
        return _shape(charter, list(edges))
    for one, other in itertools.pairwise(sorted(charter.neighbours_of(name) & edges.keys())):
        if charter.settings.topology == "expander" or not _is_connected(edges, one, other):
            _join(edges, one, other)
    return edges


def members_on(edges: Edges, members: Sequence[Member], settings: Settings) -> tuple[Member, ...]:
    """Those that the edges leave out are removed."""
    has_shares = settings.transition != "uniform" and not _is_directed(edges)
    return tuple(
        member.model_copy(
            update={
                "sends_to": tuple(sorted(edges.get(member.name, ()))),
                "share": (member.share or 1.0) if has_shares else None,
                "standing": member.standing if member.name in edges else "removed",
            }
        )
        for member in members
    )


def _has_its_shape(charter: Charter) -> bool:
    edges = edges_of(charter.staying)
    return charter.settings.topology in _OF_ANY_SIZE and edges == _shape(charter, list(edges))


def _shape(charter: Charter, names: list[str]) -> Edges:
    graph = build_graph(Settings(topology=charter.settings.topology), names)
    return {
        name: {names[i] for i in out} for name, out in zip(names, graph.successors, strict=True)
    }


def _is_directed(edges: Edges) -> bool:
    return any(one not in edges[other] for one in edges for other in edges[one])


def _is_connected(edges: Edges, one: str, other: str) -> bool:
    return other in explore(one, edges.__getitem__)


def _join(edges: Edges, one: str, other: str) -> None:
    edges[one].add(other)
    edges[other].add(one)
