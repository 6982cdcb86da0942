"""Heartbeats: whom this peer hears, and what it tells whom, when.

A routine heartbeat has a fixed size. Reports cross a link only when they change, or when the
digests at its ends differ.
"""

import math
from dataclasses import dataclass, field

from peer.protocol.events import Beat
from peer.protocol.membership import Membership
from peer.protocol.values import Heartbeat, Rules

BEATS_PER_TIMEOUT = 4
SLOW_BEAT_S = 60.0
SLOW_SILENCE_S = 2.5 * SLOW_BEAT_S
# News that comes close together shares a heartbeat.
_NEWS_GAP_TIMEOUTS = 0.002
_NEAREST_PROBES = 8
_ROTATING_PROBES = 4


@dataclass(slots=True)
class _Contact:
    needs_link_until_s: float = -math.inf
    deaf_since_s: float | None = None  # it says that it does not hear this peer
    digest: int | None = None
    unsent: set[int] = field(default_factory=set)  # peers whose reports it lacks


class Gossip:
    def __init__(self, membership: Membership, rules: Rules, now_s: float) -> None:
        self._membership = membership
        self._rules = rules
        self._neighbours = membership.graph.neighbours[membership.me]
        self._contacts = {peer: _Contact() for peer in sorted(self._neighbours)}
        self._heard_until_s: dict[int, float] = {}
        self._due: set[int] = set()
        self._candidates: list[int] = []
        self._rotation = 0
        self._slow = False
        self._final_source: int | None = None
        self._next_beat_s = self._next_news_s = now_s
        # Peers that start together would otherwise all probe each other.
        self._probe_from_s = now_s + rules.failure_timeout_s
        self.hears: frozenset[int] = frozenset()

    @property
    def wake_at_s(self) -> float:
        next_send_s = self._next_news_s if self._due else self._next_beat_s
        return min((next_send_s, *self._heard_until_s.values()))

    def receive(self, sender: int, heartbeat: Heartbeat, now_s: float) -> bool:
        """Returns whether the connection to the sender seems stuck, and is best made anew."""
        membership = self._membership
        for report in heartbeat.reports:
            if membership.merge_report(report):
                self.spread(report.peer, skip=None if report.peer == membership.me else sender)
        membership.merge_claim(heartbeat.lead)
        if not (sender in self._neighbours or heartbeat.needs_link or sender in self._candidates):
            return False
        contact = self._contacts.get(sender) or self._contacts.setdefault(sender, _Contact())
        silence_s = self._rules.failure_timeout_s
        self._heard_until_s[sender] = now_s + silence_s + heartbeat.slow * SLOW_SILENCE_S
        if heartbeat.needs_link:
            contact.needs_link_until_s = self._heard_until_s[sender]
        contact.digest = heartbeat.digest
        if not heartbeat.hears_you or sender not in self.hears:
            self.hears |= {sender}
            self._due.add(sender)
            contact.unsent.update(membership.reports)
        deaf_since_s = now_s if contact.deaf_since_s is None else contact.deaf_since_s
        stuck = not heartbeat.hears_you and now_s - deaf_since_s > silence_s
        contact.deaf_since_s = None if heartbeat.hears_you or stuck else deaf_since_s
        return stuck

    def amend(self) -> None:
        """A link whose edge is gone fades, or stays as a bridge where one is needed."""
        graph = self._membership.graph
        before, self._neighbours = self._neighbours, graph.neighbours[self._membership.me]
        for peer in sorted(self._neighbours - before):
            self._contacts.setdefault(peer, _Contact())
            self._due.add(peer)
        for peer in graph.removed:
            self._heard_until_s.pop(peer, None)
        self.hears -= graph.removed
        self._due -= graph.removed

    def spread(self, author: int, skip: int | None = None) -> None:
        """Passes a changed report on to all but the peer that it came from."""
        for peer in self.hears:
            if peer != skip:
                self._contacts[peer].unsent.add(author)
                self._due.add(peer)

    def expire(self, now_s: float) -> list[int]:
        """Returns the peers that have just been silent for too long."""
        silent = [peer for peer, until_s in self._heard_until_s.items() if until_s <= now_s]
        for peer in silent:
            del self._heard_until_s[peer]
            self._contacts[peer] = _Contact()
            self.hears -= {peer}
            if peer in self._neighbours or peer in self._candidates:  # not a bridge left unused
                self._membership.miss(peer)
        return silent

    def hurry(self) -> None:
        """Lets pending news go with the next `flush`."""
        self._next_news_s = -math.inf

    def flush(self, now_s: float, *, slow: bool, may_bridge: bool) -> list[Beat]:
        """The heartbeats that are due."""
        self._choose_candidates(may_bridge and now_s >= self._probe_from_s)
        self._choose_final_source()
        if slow != self._slow:
            self._slow, self._next_beat_s = slow, now_s
            if not slow:  # the same news wakes the others, unless they have died in their rest
                soon_s = now_s + self._rules.failure_timeout_s
                self._heard_until_s = {p: min(t, soon_s) for p, t in self._heard_until_s.items()}
        routine = now_s >= self._next_beat_s
        if routine:
            beat_s = self._rules.failure_timeout_s / BEATS_PER_TIMEOUT
            self._next_beat_s = now_s + (max(SLOW_BEAT_S, beat_s) if slow else beat_s)
            self._due.update(self._routine_receivers(now_s))
        elif not self._due or now_s < self._next_news_s:
            return []
        self._next_news_s = now_s + self._rules.failure_timeout_s * _NEWS_GAP_TIMEOUTS
        beats = [Beat(peer, self._heartbeat_for(peer, routine)) for peer in sorted(self._due)]
        self._due.clear()
        return beats

    def _choose_candidates(self, may_bridge: bool) -> None:
        candidates = self._membership.view.bridge_candidates if may_bridge else []
        if candidates != self._candidates:
            probed = self._candidates[:_NEAREST_PROBES]
            self._due.update(peer for peer in candidates[:_NEAREST_PROBES] if peer not in probed)
            self._candidates = candidates

    def _choose_final_source(self) -> None:
        """Asks one peer for the final model, so that it comes once."""
        membership = self._membership
        newest = membership.lead.stamp
        if not newest.final or newest == membership.stamps[membership.me]:
            self._final_source = None
            return
        sources = [
            p for p in membership.view.links[membership.me] if membership.stamps[p] == newest
        ]
        if self._final_source not in sources:
            self._final_source = min(sources, default=None)
            if self._final_source is not None:
                self._due.add(self._final_source)

    def _routine_receivers(self, now_s: float) -> set[int]:
        receivers = {*self._neighbours, *self._candidates[:_NEAREST_PROBES]}
        if far := self._candidates[_NEAREST_PROBES:]:
            receivers.update(far[(self._rotation + i) % len(far)] for i in range(_ROTATING_PROBES))
            receivers.update(self.hears.intersection(far))
            self._rotation += _ROTATING_PROBES
        receivers.update(p for p in self.hears if self._contacts[p].needs_link_until_s > now_s)
        return receivers

    def _heartbeat_for(self, peer: int, routine: bool) -> Heartbeat:
        membership = self._membership
        contact = self._contacts.get(peer) or _Contact()
        if routine and contact.digest not in (None, membership.digest):
            contact.unsent.update(membership.reports)
        reports = tuple([membership.reports[author] for author in contact.unsent])
        contact.unsent.clear()
        contact.digest = None
        return Heartbeat(
            lead=membership.lead,
            digest=membership.digest,
            reports=reports,
            hears_you=peer in self.hears,
            needs_link=peer in self._candidates,
            wants_final=peer == self._final_source,
            slow=self._slow,
        )
