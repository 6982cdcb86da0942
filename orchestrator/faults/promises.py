"""Checks the promises of docs/protocol.md after every step of a virtual network."""

import hashlib
import math
from collections import defaultdict
from typing import NamedTuple

from orchestrator.virtual.network import VirtualNetwork, Watcher
from peer.protocol import events as ev
from peer.protocol.graph import explore
from peer.protocol.node import Node, Phase
from peer.protocol.values import Buffer, Copy, Stamp, Verdict
from peer.store import StateStore

INITIAL_WEIGHTS = b"initial"


class BrokenPromiseError(Exception):
    pass


def require(condition: bool, promise: str) -> None:
    if not condition:
        raise BrokenPromiseError(promise)


class _Lineage(NamedTuple):
    updates: int
    visits: tuple[int, ...]


class Promises(Watcher):
    """Also stands in for training: its weights are a hash of the visits that made them."""

    network: VirtualNetwork

    def __init__(self, peers: int) -> None:
        self.failing: set[int] = set()
        self.calm_from_s = math.inf  # from then on, one walk goes on without loss
        self.handed_off_updates = 0  # at the latest acknowledgement
        self._calling_since_s: dict[int, float] = {}
        self._lineages: dict[Buffer, _Lineage] = {INITIAL_WEIGHTS: _Lineage(0, (0,) * peers)}
        self._offers: dict[int, Stamp] = {}
        self._acknowledged: dict[int, Stamp] = defaultdict(Stamp)
        self._held: dict[int, Stamp] = defaultdict(Stamp)
        self._committed_visit: dict[int, Buffer] = defaultdict(bytes)
        self._storing_visit: dict[int, Buffer] = {}
        self._trained: set[tuple[int, Stamp]] = set()
        self._finals: dict[Stamp, Buffer] = {}
        self._last_calm_visit: Stamp | None = None
        self._heard_s: dict[tuple[int, int], float] = {}

    def train(self, peer: int, visit: ev.Visit) -> ev.Visited | ev.VisitFailed:
        if peer in self.failing:
            return ev.VisitFailed(visit.ticket, "it fails")
        before = self._lineages[visit.copy.weights]
        weights = hashlib.sha1(b"%b%d" % (bytes(visit.copy.weights), peer)).digest()
        visits = tuple(count + (who == peer) for who, count in enumerate(before.visits))
        self._lineages[weights] = _Lineage(before.updates + visit.steps, visits)
        return ev.Visited(visit.ticket, weights, local_state=weights)

    def happened(self, peer: int, what: str) -> None:
        if what == "loses its disk":
            for record in (self._acknowledged, self._committed_visit, self._storing_visit):
                record.pop(peer, None)
        elif what == "starts":
            saved = self.network.hosts[peer].store.load()
            require(not saved.damaged, "1: a power cut never damages the stored state")
            self._held[peer] = saved.copy.journey.stamp if saved.copy else Stamp()
            require(self._held[peer] >= self._acknowledged[peer], "1: an acknowledged hop is kept")
            in_doubt = self._storing_visit.pop(peer, None)
            require(
                saved.local_state in (self._committed_visit[peer], in_doubt),
                "1: the optimizer state commits with its visit",
            )
            self._committed_visit[peer] = saved.local_state
            self._trained = {visit for visit in self._trained if visit[0] != peer}

    def stepped(self, peer: int, event: ev.Event, effects: list[ev.Effect]) -> None:
        node = self.network.hosts[peer].node
        assert node is not None
        require(node.stamp >= self._held[peer], "3: a peer never goes back to an older copy")
        self._held[peer] = node.stamp
        if node.phase is Phase.CALLING:
            self._calling_since_s.setdefault(peer, self.network.now_s)
        elif node.phase is not Phase.SAVING:
            self._calling_since_s.pop(peer, None)
        match event:
            case ev.Heard():
                self._heard_s[peer, event.sender] = self.network.now_s
            case ev.Offered():
                self._offers[event.ticket] = event.copy.journey.stamp
            case ev.Stored() if peer in self._storing_visit:
                self._committed_visit[peer] = self._storing_visit.pop(peer)
            case ev.StoreFailed():
                self._storing_visit.pop(peer, None)
        for effect in effects:
            match effect:
                case ev.Beat() | ev.SetTimer():
                    pass
                case ev.Reply() if effect.receipt.verdict is Verdict.STORED:
                    self._check_acknowledged(peer, self._offers.pop(effect.ticket))
                case ev.Visit():
                    self._check_visit(node, effect)
                case ev.Store():
                    self._check_copy(effect.copy)
                    if effect.local_state is not None:
                        self._storing_visit[peer] = effect.local_state
                    if effect.copy.journey.stamp.final:
                        self._check_final(peer, effect.copy)
                case ev.Send():
                    self._check_copy(effect.copy)

    def _check_acknowledged(self, peer: int, stamp: Stamp) -> None:
        certain = StateStore(self.network.hosts[peer].disk.worst_case(), "virtual").load().copy
        require(
            certain is not None and certain.journey.stamp >= stamp,
            "1: an acknowledged hop is on the receiver's disk",
        )
        self.handed_off_updates = stamp.updates
        self._acknowledged[peer] = max(self._acknowledged[peer], stamp)

    def _check_copy(self, copy: Copy) -> None:
        journey = copy.journey
        require(
            self._lineages[copy.weights] == (journey.stamp.updates, journey.visits),
            "1: the counters are those of the weights, so each visit counts once",
        )
        require(journey.stamp.updates <= self.network.rules.updates, "the run has its length")

    def _check_visit(self, node: Node, visit: ev.Visit) -> None:
        stamp = visit.copy.journey.stamp
        require((node.me, stamp) not in self._trained, "3: a hand-off is trained on once")
        self._trained.add((node.me, stamp))
        require(
            visit.local_state == self._committed_visit[node.me],
            "1: a visit starts from the optimizer state of the last committed one",
        )
        if self.network.now_s >= self.calm_from_s:
            last, self._last_calm_visit = self._last_calm_visit, stamp
            require(
                last is None or stamp.updates == last.updates + self.network.rules.local_steps,
                "3: peers that reach each other converge on one walk",
            )

    def _check_final(self, peer: int, copy: Copy) -> None:
        stamp = copy.journey.stamp
        require(stamp.updates == self.network.rules.updates, "5: a final model is fully trained")
        if stamp not in self._finals:
            # By what was really delivered, not by what the peer believes.
            called_s = self._calling_since_s.get(peer, self.network.now_s)
            since_s = called_s - self.network.rules.failure_timeout_s
            everyone = range(len(self.network.graph))
            reached = explore(
                peer,
                lambda a: [b for b in everyone if self._heard_s.get((a, b), -math.inf) > since_s],
            )
            require(
                len(reached) > self.network.rules.quorum * len(everyone),
                "4: a fragment does not finish the run",
            )
        require(
            self._finals.setdefault(stamp, copy.weights) == copy.weights,
            "5: one stamp, one final model",
        )
