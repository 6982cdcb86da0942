"""A graph that changes: the mending, and the real protocol under it on the virtual clock."""

import random
from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.operating import mending
from orchestrator.provisioning import members_of
from orchestrator.topology import build_graph, transition_matrix
from orchestrator.virtual.network import Links, VirtualNetwork
from peer.charter import Charter, Member
from peer.protocol import events as ev
from peer.protocol.graph import explore
from peer.settings import BUILT_IN_TOPOLOGIES, WALKS, Settings

TOPOLOGIES = st.sampled_from(BUILT_IN_TOPOLOGIES)
# A kind of change, and which member it concerns.
CHANGES = st.lists(
    st.tuples(st.sampled_from(["add", "attach", "remove"]), st.integers(0, 99)), max_size=6
)
MOST_PEERS = 12


def founded(topology, peers=4, **values):
    settings = Settings(topology=topology, peers=peers, **values)
    members = members_of(build_graph(settings), ["nowhere:1"] * peers)
    return Charter(run="run", settings=settings, members=members)


def amended(charter, members):
    return charter.changed(edition=charter.edition + 1, members=members)


def steps_of(charter, kind, number):
    """The editions that the operator's command would sign."""
    names = [member.name for member in charter.staying]
    chosen = names[number % len(names)]
    if kind == "remove" and len(names) > 3:
        leaving, removed = mending.without_member(charter, chosen)
        return [first := amended(charter, leaving), amended(first, removed)]
    new = Member(name=f"new-{charter.edition}", address="nowhere:1", sends_to=())
    attaches = kind == "attach" and charter.settings.topology != "exponential"
    return [amended(charter, mending.with_member(charter, new, [chosen] * attaches))]


@given(TOPOLOGIES, CHANGES)
def test_the_mended_matrix_reaches_every_member_and_keeps_their_shares(topology, changes):
    charter = founded(topology)
    for change in changes:
        before, charter = charter, steps_of(charter, *change)[-1]
        graph = charter.graph
        assert graph.names[: len(before.graph)] == before.graph.names
        assert set(explore(min(graph.members), graph.successors.__getitem__)) == graph.members
        matrix = transition_matrix(graph)[np.ix_(*[sorted(graph.members)] * 2)]
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)


def test_a_ring_stays_a_ring_and_a_star_stays_whole():
    ring = steps_of(steps_of(founded("ring"), "add", 0)[-1], "remove", 1)[-1]
    assert ring.neighbours_of("new-0") == {"peer-3", "peer-0"}
    assert ring.neighbours_of("peer-2") == {"peer-0", "peer-3"}
    star = founded("ring", peers=1)
    for _ in range(3):
        star = steps_of(star, "attach", 0)[-1]
    assert steps_of(star, "remove", 0)[-1].neighbours_of("new-1") == {"new-0", "new-2"}


class Operated(VirtualNetwork):
    """Each host has an edition of its own, and hands it on ahead of its heartbeats."""

    def __init__(self, charter, seed):
        super().__init__(charter.graph, charter.settings.rules, b"0", self.train, 0.2, seed)
        self.hosts += [type(self.hosts[0])() for _ in range(MOST_PEERS)]
        self.shard_sizes = [1] * len(self.hosts)
        self.charters = dict.fromkeys(range(len(charter.graph)), charter)
        self.trained = []

    def train(self, peer, visit):
        self.trained.append(visit.copy.journey.stamp.updates)
        return ev.Visited(visit.ticket, b"%d" % hash((visit.copy.weights, peer)), b"state")

    def start(self, peer):
        charter = self.charters[peer]
        if charter.members[peer].standing == "member":
            self.graph, self.rules = charter.graph, self.rules._replace(stopped=charter.stopped)
            super().start(peer)

    def amend(self, peer, charter):
        node, before = self.hosts[peer].node, self.charters[peer]
        if node and charter.edition > before.edition and peer in charter.graph.members:
            self.charters[peer] = charter
            super().deliver(peer, ev.Amended(charter.graph, charter.stopped))
            if charter.members[peer].standing != before.members[peer].standing:
                leave = partial(self.deliver, peer, ev.Leave(after_visit=True))
                self.after(self.rules.failure_timeout_s / 2, leave)

    def deliver(self, peer, event):
        if isinstance(event, ev.Heard):
            self.amend(peer, self.charters[event.sender])
            if event.sender not in self.charters[peer].graph.members:
                return
        super().deliver(peer, event)

    def nodes(self, charter):
        return [self.hosts[peer].node for peer in sorted(charter.graph.members)]


@given(TOPOLOGIES, st.sampled_from(WALKS), CHANGES, st.booleans(), st.integers(0, 999))
def test_a_run_goes_on_through_changes_and_stops_on_one_model(topology, walk, changes, kills, seed):
    charter = founded(topology, walk=walk, seed=seed, updates=10**6, local_steps=5)
    chance, network = random.Random(seed), Operated(charter, seed)
    network.links = Links(delay_s=0.1, jitter_s=0.05)
    for peer in range(4):
        network.start(peer)

    def hand_over(new):
        staying = [p for p, m in enumerate(new.members) if m.standing == "member"]
        assert network.run(network.now_s + 99, lambda: any(network.hosts[p].node for p in staying))
        network.amend(chance.choice([p for p in staying if network.hosts[p].node]), new)

    for change in changes:
        network.run(network.now_s + chance.uniform(1, 20))
        if kills:
            network.crash(victim := chance.choice(sorted(charter.graph.members)))
            network.after(chance.uniform(0, 30), partial(network.start, victim))
        for edition in steps_of(charter, *change):
            hand_over(charter := edition)
            for peer, member in enumerate(charter.members):
                if peer not in network.charters:
                    network.charters[peer] = charter
                    network.after(chance.uniform(0, 15), partial(network.start, peer))
                if member.standing == "leaving":
                    network.run(network.now_s + 10)
                    network.run(network.now_s + 120, lambda p=peer: not network.hosts[p].node)
    network.run(network.now_s + 60)
    visits = len(network.trained)
    network.run(network.now_s + 20)
    assert len(network.trained) > visits + 10
    hand_over(charter.changed(edition=charter.edition + 1, stopped=True))
    network.run(network.now_s + 60)
    (final,) = {(node.stamp, node.copy.weights) for node in network.nodes(charter)}
    assert final[0].final
    assert kills or network.trained == list(range(0, final[0].updates, 5))
