"""Stories of the real protocol on the virtual clock, under default settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.faults.promises import INITIAL_WEIGHTS, Promises
from orchestrator.faults.transcript import Transcript
from orchestrator.topology import build_graph
from orchestrator.virtual.network import VirtualNetwork, Watcher
from peer.protocol import events as ev
from peer.protocol.node import Phase
from peer.protocol.status import status_of
from peer.settings import BUILT_IN_TOPOLOGIES, Settings
from peer.transport.messages import encode_heartbeat

TIMEOUT_S = Settings().failure_timeout_s


class Story(Watcher):
    def __init__(self, peers, absent=(), visit_s=1.0, **settings):
        settings = Settings(peers=peers, **{"updates": 10**6, "local_steps": 5} | settings)
        self.promises = Promises(peers)
        self.net = self.promises.network = VirtualNetwork(
            build_graph(settings),
            settings.rules,
            INITIAL_WEIGHTS,
            self.promises.train,
            visit_s / 5,
            0,
        )
        self.transcript = Transcript(self.net)
        self.net.watchers = [self.promises, self.transcript, self]
        self.visits, self.sends, self.beats = [], [], []
        for peer in set(range(peers)) - set(absent):
            self.net.start(peer)

    def stepped(self, peer, event, effects):
        for effect in effects:
            if isinstance(effect, ev.Visit):
                self.visits.append((self.net.now_s, peer, effect.copy.journey.stamp.updates))
            elif isinstance(effect, ev.Send):
                self.sends.append((peer, effect.receiver))
            elif isinstance(effect, ev.Beat):
                self.beats.append(effect.heartbeat)

    def wait(self, duration_s):
        """What follows is recorded afresh."""
        self.visits, self.sends, self.beats = [], [], []
        self.net.run(self.net.now_s + duration_s)

    def until(self, condition, timeout_s=1000):
        assert self.net.run(self.net.now_s + timeout_s, condition), self.transcript

    def holder(self):
        """Runs into the next visit."""
        seen = len(self.visits)
        self.until(lambda: len(self.visits) > seen)
        return self.visits[-1][1]

    def status(self, peer):
        return status_of(self.net.hosts[peer].node)

    def finish(self):
        nodes = [host.node for host in self.net.hosts if host.node]
        self.until(lambda: all(n.stamp.final and n.stamp == nodes[0].stamp for n in nodes))
        return status_of(nodes[0])

    def split(self, side):
        rest = set(range(len(self.net.hosts))) - set(side)
        self.net.links.cut = {pair for a in side for b in rest for pair in [(a, b), (b, a)]}


def test_a_whole_run_of_two_peers():
    story = Story(2, updates=8)
    story.finish()
    story.wait(1)
    lines = [
        text.partition(" (")[0] for _, text in story.transcript.entries if "reaches" not in text
    ]
    assert lines == [
        "peer-0 starts",
        "peer-1 starts",
        "peer-0 stores the model at 0 updates",
        "peer-0 trains on the model at 0 updates",
        "peer-0 stores the model at 5 updates",
        "peer-0 sends peer-1 the model at 5 updates",
        "peer-1 is offered the model at 5 updates",
        "peer-1 stores the model at 5 updates",
        "peer-1 answers stored",
        "peer-1 trains on the model at 5 updates",
        "peer-0 learns from peer-1: stored",
        "peer-1 stores the model at 8 updates",
        "peer-1 stores the final model at 8 updates",
        "peer-1 sends peer-0 the final model at 8 updates",
        "peer-0 is offered the final model at 8 updates",
        "peer-0 stores the final model at 8 updates",
        "peer-0 answers stored",
        "peer-1 learns from peer-0: stored",
    ]


@given(
    st.sampled_from(BUILT_IN_TOPOLOGIES),
    st.sampled_from([4, 8, 14]),
    st.floats(0, 30),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_walk_resumes_within_two_timeouts_and_loses_one_visit(
    kind, peers, after_s, refuses, seed
):
    story = Story(peers, topology=kind, seed=seed)
    story.net.links.refuse_when_down, story.net.links.delay_s = refuses, 0.05
    story.wait(after_s)
    holder = story.holder()
    died_s, _, updates = story.visits[-1]
    story.net.crash(holder)
    story.holder()
    resumed_s, _, resumed_at = story.visits[-1]
    assert resumed_s - died_s < 2 * TIMEOUT_S
    assert resumed_at == updates


@pytest.mark.parametrize("seed", range(8))
def test_holder_and_predecessor_die_and_the_newest_living_copy_goes_on(seed):
    story = Story(12, seed=seed)
    story.wait(40)
    dead = {story.holder(), story.sends[-1][0]}
    for peer in dead:
        story.net.crash(peer)
    newest = max(host.node.stamp.updates for host in story.net.hosts if host.node)
    story.wait(2 * TIMEOUT_S)
    assert story.visits[0][2] == newest


def test_a_neighbour_known_to_be_down_costs_no_waiting_and_is_visited_once_back():
    story = Story(6)
    story.net.links.refuse_when_down = False
    story.wait(5)
    story.net.crash(3)
    story.wait(3 * TIMEOUT_S)
    story.wait(300)
    assert np.diff([time_s for time_s, _, _ in story.visits]).max() < 1.01
    assert all(b in story.net.graph.successors[a] - {3} for a, b in story.sends)
    story.net.start(3)
    story.wait(100)
    assert 3 in {peer for _, peer, _ in story.visits}


@pytest.mark.parametrize(
    ("kind", "dead"),
    [("ring", {2}), ("ring", {1, 2, 6}), ("ring", {0, 3, 5, 7}), ("expander", {0, 4, 7})],
)
def test_every_live_peer_keeps_its_share(kind, dead):
    story = Story(10, topology=kind, visit_s=0.01)
    story.wait(1)
    for peer in dead:
        story.net.crash(peer)
    story.wait(5 * TIMEOUT_S)
    story.net.watchers = [story]
    story.wait(200)
    shares = np.bincount([peer for _, peer, _ in story.visits], minlength=10) / len(story.visits)
    expected = [0 if peer in dead else 1 / (10 - len(dead)) for peer in range(10)]
    np.testing.assert_allclose(shares, expected, atol=0.035)


def test_a_gap_wider_than_the_probes_is_bridged():
    story = Story(60, absent=[*range(5, 18), *range(35, 48)], start_timeout_s=0)
    story.wait(3 * TIMEOUT_S)
    assert len(story.status(0)["up"]) == 34
    assert story.status(0)["state"] == "running"


def test_without_bridges_the_walk_keeps_to_the_graph():
    story = Story(8, absent=[0, 2], start_timeout_s=0, bridge=False, updates=500)
    story.net.crash(1)
    story.net.start(1)
    story.wait(200)
    assert all(b in story.net.graph.successors[a] for a, b in story.sends)
    assert (story.status(3)["state"], story.status(1)["state"]) == ("finished", "waiting")


def test_the_run_starts_without_the_first_peer_after_the_start_timeout():
    story = Story(5, absent=[0], updates=300)
    story.wait(299)
    assert not story.visits
    assert "4 of 5 peers are within reach" in story.status(2)["reason"]
    assert story.finish()["unseen"] == ["peer-0"]


def test_a_network_that_waits_beats_slowly_and_starts_without_a_peer_that_died_meanwhile():
    story = Story(7, absent=[6], start_timeout_s=1000)
    story.wait(100)
    story.wait(600)
    assert len(story.beats) == 2 * 6 * 10
    story.wait(299)
    story.net.crash(3)
    story.wait(3 * TIMEOUT_S)
    assert story.visits


def test_a_takeover_is_not_starved_by_churn():
    story = Story(20, topology="chord")
    story.wait(5)
    holder = story.holder()
    story.net.crash(holder)
    others = [peer for peer in range(20) if peer not in (holder, story.sends[-1][0])]
    for turn in range(50):
        peer = others[turn % len(others)]
        story.net.after(2 * turn, lambda peer=peer: story.net.crash(peer))
        story.net.after(2 * turn + 12, lambda peer=peer: story.net.start(peer))
    story.wait(3.5 * TIMEOUT_S)
    assert story.visits


def test_peers_that_start_minutes_apart_make_one_walk():
    story = Story(5, absent=range(5), updates=3000)
    for minute, peer in enumerate([3, 1, 4, 2, 0]):
        story.net.at(120 * minute, lambda peer=peer: story.net.start(peer))
    story.wait(1200)
    assert [updates for _, _, updates in story.visits] == list(range(0, 3000, 5))


def test_the_larger_side_goes_on_and_the_smaller_pauses():
    story = Story(7)
    story.wait(10)
    holder = story.holder()
    small = {holder, (holder + 1) % 7, (holder + 2) % 7}
    story.split(small)
    story.wait(2 * TIMEOUT_S)
    story.wait(100)
    assert story.visits and not small & {peer for _, peer, _ in story.visits}
    assert story.status(holder)["state"] == "paused"
    assert "3 of 7 peers are within reach; the walk needs 4" in story.status(holder)["reason"]
    last = story.visits[-1][2]
    story.net.links.cut = set()
    story.wait(60)
    assert [u for _, _, u in story.visits] == list(
        range(last + 5, last + 5 + 5 * len(story.visits), 5)
    )


def test_an_even_split_pauses_both_sides_even_on_the_last_visit():
    story = Story(4, updates=50)
    story.until(lambda: len(story.visits) == 10)
    story.split({0, 1})
    story.wait(600)
    assert {story.status(peer)["state"] for peer in range(4)} == {"paused"}
    story.net.links.cut = set()
    assert story.finish()["takeovers"] == 0
    assert not story.visits


def test_a_lower_quorum_lets_a_fragment_finish():
    story = Story(4, absent=[2, 3], updates=50, quorum=0.25)
    assert story.finish()["unseen"] == ["peer-2", "peer-3"]


def test_two_finished_copies_settle_on_one():
    story = Story(4, updates=200, quorum=0)
    story.wait(5)
    story.split({0, 1})
    story.wait(200)
    finals = {host.node.stamp for host in story.net.hosts}
    assert len(finals) == 2 and all(stamp.final for stamp in finals)
    story.net.links.cut = set()
    story.finish()
    assert story.net.hosts[0].node.stamp == max(finals)


def test_two_running_copies_become_one_soon_after_they_can_meet():
    story = Story(30, quorum=0)
    story.wait(5)
    story.split(range(8, 23))
    story.wait(100)
    story.net.links.cut = set()
    story.wait(2 * TIMEOUT_S)
    story.wait(60)
    assert set(np.diff([updates for _, _, updates in story.visits])) == {5}


def test_a_long_visit_is_no_death():
    status = Story(3, visit_s=30 * TIMEOUT_S, updates=15).finish()
    assert (status["takeovers"], status["reroutes"]) == (0, 0)


def test_a_visit_that_keeps_killing_its_process_is_skipped():
    story = Story(3)
    holder = story.holder()
    for _ in range(3):
        story.net.crash(holder)
        story.net.start(holder)
        successor = story.holder()
    assert successor != holder
    story.wait(0.1)
    assert "ended 3 times in one visit" in story.status(successor)["troubles"][f"peer-{holder}"]


def test_a_leaving_holder_hands_on_and_is_not_waited_for():
    story = Story(5)
    story.wait(5)
    holder = story.holder()
    story.net.deliver(holder, ev.Leave())
    story.wait(0.5)
    assert story.net.hosts[holder].node is None
    assert story.net.hosts[story.visits[0][1]].node.phase is Phase.VISITING
    assert story.status((holder + 2) % 5)["down"] == [f"peer-{holder}"]


def test_two_full_disks_do_not_cut_a_ring():
    story = Story(7, updates=1500)
    story.net.hosts[2].disk.full = story.net.hosts[5].disk.full = True
    story.until(lambda: story.net.hosts[3].node.stamp.final)
    assert story.status(3)["unseen"] == ["peer-2", "peer-5"]
    assert "stands aside" in story.status(5)["reason"]
    assert "No space left" in story.status(3)["troubles"]["peer-5"]


@pytest.mark.parametrize("peers", [8, 40])
def test_routine_heartbeats_are_small_at_any_size_and_slow_after_the_run(peers):
    story = Story(peers, updates=500)
    story.wait(20)
    story.wait(50)
    assert len(story.beats) == 2 * peers * 20
    assert max(encode_heartbeat(beat).ByteSize() for beat in story.beats) < 40
    story.finish()
    story.wait(60)
    story.wait(600)
    assert len(story.beats) == 2 * peers * 10
