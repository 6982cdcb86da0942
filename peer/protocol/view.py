"""The network as one peer sees it: which links work, whom it reaches, and where the walk may go."""

from collections.abc import Mapping
from functools import cached_property

from peer.protocol.graph import Graph, Row, explore, metropolis_row, uniform_row
from peer.protocol.values import Report

_NOBODY: frozenset[int] = frozenset()


class View:
    """Holds until a report changes who is heard, or who is missing."""

    def __init__(self, graph: Graph, me: int, reports: Mapping[int, Report]) -> None:
        self._graph = graph
        self._me = me
        # Reported missing, and silent since. A live peer answers that with a new report.
        self.missing = missing = {
            peer
            for report in reports.values()
            for peer, version in report.missing
            if peer in reports and reports[peer].version <= version
        }
        hears = {peer: reports[peer].hears for peer in reports.keys() - graph.removed}
        self.links: dict[int, frozenset[int]] = {}

        def links_of(peer: int) -> frozenset[int]:
            # Both ends have to vouch for a link, and one of them must not be missing: or peers
            # that die one after another would keep each other alive with their last reports.
            heard = hears[peer] - missing if peer in missing else hears[peer]
            self.links[peer] = frozenset([p for p in heard if peer in hears.get(p, _NOBODY)])
            return self.links[peer]

        self.reach = frozenset(explore(me, links_of))

    @cached_property
    def intact(self) -> bool:
        """Every member is up and every edge works."""
        return self.reach == self._graph.members and all(
            self._graph.neighbours[peer] <= links for peer, links in self.links.items()
        )

    @cached_property
    def parents(self) -> dict[int, int]:
        """A tree of working links: for each other peer within reach, the next towards this one."""
        parents: dict[int, int] = {}
        for peer, links in self.links.items():  # the nearest come first
            parents |= dict.fromkeys(links - parents.keys() - {self._me}, peer)
        return parents

    @cached_property
    def _edges(self) -> dict[int, frozenset[int]]:
        """The working links that are edges of the graph, not bridges."""
        return {peer: links & self._graph.neighbours[peer] for peer, links in self.links.items()}

    @cached_property
    def _island(self) -> frozenset[int]:
        """Whom this peer reaches without a bridge."""
        return frozenset(explore(self._me, self._edges.__getitem__))

    @cached_property
    def bridge_candidates(self) -> list[int]:
        """Those beyond a dead neighbour, nearest first, as far as the first working bridges."""
        neighbours, linked = self._graph.neighbours, self.links[self._me]

        def onward(peer: int) -> list[int]:
            return [] if peer in linked else sorted(neighbours[peer] - self._island)

        beyond = explore(self._me, onward)[1:]
        return [peer for peer in beyond if peer not in neighbours[self._me]]

    @cached_property
    def row(self) -> Row:
        """This peer's row of the transition matrix, mended around what is down."""
        graph, me = self._graph, self._me
        if self.intact:
            return graph.rows[me]
        if graph.directed and len(self.reach) > 1 and self._one_way_edges_suffice():
            return uniform_row(graph.successors[me] & self.links[me])
        # Metropolis-Hastings over what works keeps the live peers' shares in proportion.
        edges = self._edges if self._island == self.reach else self.links
        return metropolis_row(me, edges, graph.weights)

    def _one_way_edges_suffice(self) -> bool:
        successors = self._graph.successors
        forward = explore(self._me, lambda peer: successors[peer] & self.links[peer])
        back = explore(
            self._me, lambda peer: [p for p in self.links[peer] if peer in successors[p]]
        )
        return len(forward) == len(back) == len(self.reach)
