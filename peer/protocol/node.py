"""One peer's part in the walk: events in, effects out.

The one rule: the peer with the newest copy within reach answers for the walk. A hand-off moves
that duty, since the receiver's copy is newer than the sender's. A peer that comes by it in any
other way calls the roll first: every peer within reach answers with its own copy's stamp.

    IDLE      has the newest copy, and a quorum     -> CALLING
    CALLING   all have answered, none is newer      -> SAVING (as final, at the run's end)
    any       is offered a newer copy               -> SAVING
    SAVING    stored                                -> HOLDING, or IDLE with the final model
              the disk refuses                      -> IDLE
    HOLDING   not visited here yet, or drew itself  -> VISITING
              drew another                          -> SENDING
              no quorum, a rival, or the run is over -> IDLE
    VISITING  done                                  -> SAVING
              failed                                -> HOLDING
    SENDING   certainly not delivered               -> HOLDING
              delivered, or in doubt                -> IDLE
    any but SAVING learns of a newer copy           -> IDLE
"""

import random
from collections import deque
from enum import Enum, auto

from peer.protocol import events as ev
from peer.protocol.gossip import Gossip
from peer.protocol.graph import Graph
from peer.protocol.membership import Membership
from peer.protocol.values import (
    MAX_TROUBLE_CHARS,
    Buffer,
    Claim,
    Copy,
    Journey,
    Receipt,
    Rules,
    Score,
    Stamp,
    Verdict,
)
from peer.protocol.walks import next_peer

# In failure timeouts: how long links may take to come up after a start, bridges after a cut;
# how long a network that waits to start keeps its heartbeats fast after a change;
# and the least and the most that a peer with a failing disk stays away.
_WARM_UP = 0.5
_SETTLE = 0.1
_QUIET = 3
_FIRST_ABSENCE = 3
_LONGEST_ABSENCE = 360


class Phase(Enum):
    IDLE = auto()
    CALLING = auto()
    SAVING = auto()
    HOLDING = auto()
    VISITING = auto()
    SENDING = auto()


class Node:
    def __init__(
        self,
        graph: Graph,
        me: int,
        rules: Rules,
        samples: int,
        saved: ev.Store,
        entropy: int,
        now_s: float,
    ) -> None:
        """`saved` is what the disk holds, or the initial model; `entropy` is new at each start."""
        self.graph, self.me, self.rules, self._samples = graph, me, rules, samples
        self.copy = saved.copy
        self.phase = Phase.IDLE
        self._local_state = saved.local_state or b""
        self._random = random.Random(entropy)
        self.membership = Membership(graph, me, self._random.getrandbits(32) | 1, self.stamp)
        self._gossip = Gossip(self.membership, rules, now_s)
        self._effects: list[ev.Effect] = []
        self._now_s = self._started_s = self._view_changed_s = now_s
        self._timer_s: float | None = None
        self._deadlines_s: list[float] = []
        self._view = self.membership.view
        self._ticket = 0  # of the visit or hand-off under way
        self._offers: deque[ev.Offered] = deque()
        self._saving: tuple[ev.Store, int | None] | None = None  # with the offer that it answers
        self._asked: dict[int, int] = {}  # the roll call that each peer has to answer
        self._settled_s: float | None = None
        self._avoid_until_s: dict[int, float] = {}
        self._getting_final: set[int] = set()
        self._troubles: dict[str, str] = {}
        self._score: Score | None = None
        self._absent_until_s = now_s
        self._absence_timeouts = _FIRST_ABSENCE
        self._warm = False  # it has seen every link work
        self._restarted = self.stamp.moves > 0  # the copy dates from an earlier life
        self._handed_on = self._saw_rival = self._rerouting = False
        self._barren = self._leaving = self._gone = False

    @property
    def stamp(self) -> Stamp:
        return self.copy.journey.stamp

    @property
    def has_quorum(self) -> bool:
        reach = self.membership.view.reach
        return len(reach) > self.rules.quorum * len(self.graph.members) and self.present

    @property
    def present(self) -> bool:
        """False while this peer stands aside, because its disk failed or it is leaving."""
        return self._now_s >= self._absent_until_s and not self._gone

    def handle(self, event: ev.Event, now_s: float) -> list[ev.Effect]:
        """The effects are to be started in order. `now_s` is from a monotonic clock."""
        if self._gone:
            return []
        self._now_s = now_s
        self._effects = []
        effects = self._effects
        self._deadlines_s = [self._absent_until_s]
        self._absorb(event)
        effects.extend(map(ev.Disconnect, self._gossip.expire(now_s)))
        self._publish()
        self._advance()
        if self._leaving and self.phase is Phase.IDLE:
            self._gone = True
            self._gossip.hurry()
        self._publish()
        may_bridge = self.rules.bridge and self.present
        effects += self._gossip.flush(now_s, slow=self._at_rest(), may_bridge=may_bridge)
        wake_at_s = min((self._gossip.wake_at_s, *(t for t in self._deadlines_s if t > now_s)))
        if self._gone:
            effects.append(ev.Exit())
        elif self._timer_s is None or wake_at_s < self._timer_s:
            self._timer_s = wake_at_s
            effects.append(ev.SetTimer(wake_at_s))
        return effects

    def foresee(self, store: ev.Store) -> ev.Visit | ev.Send | None:
        """What will follow the store unless something happens, so that it can be begun."""
        copy, journey = store.copy, store.copy.journey
        if self.rules.is_over(journey.stamp) or self._leaving or not self.has_quorum:
            return None
        if not journey.visited:
            steps = self.rules.visit_steps(journey, self._samples)
            return ev.Visit(0, copy, self._local_state_for(copy), steps)
        if (receiver := self.likely_receiver(journey)) is None:
            return None
        return ev.Send(0, receiver, copy._replace(journey=journey.after_hop(self.me)))

    def likely_receiver(self, visited: Journey) -> int | None:
        if not (row := self._view.row) or self.rules.is_over(visited.stamp):
            return None
        receiver = next_peer(self.rules, row, self.me, self.graph.weights, visited)
        return None if receiver == self.me else receiver

    def _absorb(self, event: ev.Event) -> None:
        match event:
            case ev.Heard():
                if self._gossip.receive(event.sender, event.heartbeat, self._now_s):
                    self._effects.append(ev.Disconnect(event.sender))
                if event.heartbeat.wants_final:
                    self._send_final(event.sender)
            case ev.Tick():
                self._timer_s = None
            case ev.Offered():
                self._offers.append(event)
            case ev.Stored():
                self._on_stored()
            case ev.StoreFailed(reason):
                self._on_store_failed(reason)
            case ev.Visited() if self._awaits(Phase.VISITING, event.ticket):
                self.phase = Phase.HOLDING
                self._barren = False
                self._troubles.pop("visit", None)
                steps = self.rules.visit_steps(self.copy.journey, self._samples)
                journey = self.copy.journey.after_visit(
                    self.me, steps, self._samples, event.gradient_norm
                )
                copy = Copy(journey, event.weights, event.grain, event.schema)
                self._save(ev.Store(copy, event.local_state))
            case ev.VisitFailed() if self._awaits(Phase.VISITING, event.ticket):
                self._skip_visit(event.reason)
            case ev.Sent():
                self._on_sent(event)
            case ev.Noticed(topic, text):
                self._troubles[topic] = text
            case ev.Scored(stamp, score) if stamp == self.stamp:
                self._score = score
            case ev.Amended(graph, stopped):
                self.graph, self.rules = graph, self.rules._replace(stopped=stopped)
                self.membership.amend(graph)
                self._gossip.amend()
            case ev.Leave(after_visit):
                self._leaving = True
                if self.phase is Phase.VISITING and not after_visit:
                    self._enter(Phase.HOLDING)

    def _advance(self) -> None:
        while self._offers and self.phase is not Phase.SAVING:
            self._consider(self._offers.popleft())
        if self.phase is Phase.SAVING:
            return
        if self._outdone() or self.stamp.final:
            self._handed_on |= self.phase is Phase.SENDING
            self._enter(Phase.IDLE)
            return
        if self.phase is Phase.HOLDING:
            self._move_on()
        if self.phase in (Phase.IDLE, Phase.CALLING):
            self._call_roll()

    def _outdone(self) -> bool:
        return self.membership.lead.peer != self.me

    def _enter(self, phase: Phase) -> None:
        self._settled_s = None
        if self.phase is Phase.VISITING:
            self._effects.append(ev.CancelVisit())
        self.phase = phase

    def _awaits(self, phase: Phase, ticket: int) -> bool:
        return self.phase is phase and ticket == self._ticket

    def _keep(self, journey: Journey) -> None:
        self.copy = self.copy._replace(journey=journey)
        self.membership.merge_claim(Claim(self.me, self.membership.own.life, journey.stamp))

    def _publish(self) -> None:
        """Renews this peer's report if it no longer holds."""
        membership, own = self.membership, self.membership.own
        # A peer that cannot take the model says that it hears nobody, and the walk goes around.
        hears = self._gossip.hears if self.present else frozenset()
        trouble = "; ".join(filter(None, self._troubles.values()))[:MAX_TROUBLE_CHARS]
        news = (hears, membership.roll_call, self._barren, trouble, self._score)
        if (
            news != (own.hears, own.roll_call, own.barren, own.trouble, own.score)
            or (self.stamp.final and own.stamp != self.stamp)
            or self.me in membership.view.missing
        ):
            membership.publish(
                own._replace(
                    hears=hears,
                    roll_call=membership.roll_call,
                    barren=self._barren,
                    trouble=trouble,
                    score=self._score,
                )
            )
            self._gossip.spread(self.me)
        if membership.view is not self._view:
            if membership.view.reach != self._view.reach:
                self._view_changed_s = self._now_s
            self._view = membership.view
            self._warm = self._warm or self._view.intact

    # Receiving and storing

    def _consider(self, offer: ev.Offered) -> None:
        stamp = offer.copy.journey.stamp
        if stamp == self.stamp:
            self._reply(offer.ticket, Verdict.STORED)
        elif self._outdated(stamp):
            self._reply(offer.ticket, Verdict.OUTDATED)
        elif self._leaving:
            self._reply(offer.ticket, Verdict.REFUSED, "it is shutting down")
        else:
            self._saw_rival = self.stamp.rivals(stamp)
            self._rerouting = False
            self._save(ev.Store(offer.copy), offer.ticket)

    def _outdated(self, offered: Stamp) -> bool:
        return offered < self.membership.lead.stamp

    def _reply(self, ticket: int, verdict: Verdict, reason: str = "") -> None:
        self._effects.append(ev.Reply(ticket, Receipt(verdict, self.membership.lead, reason)))

    def _save(self, store: ev.Store, offer_ticket: int | None = None) -> None:
        self._enter(Phase.SAVING)
        self._saving = (store, offer_ticket)
        self._effects.append(store)

    def _on_stored(self) -> None:
        assert self._saving is not None
        (store, offer_ticket), self._saving = self._saving, None
        self._local_state, self._score = self._local_state_for(store.copy), None
        self.copy = store.copy
        self._keep(store.copy.journey)
        if store.local_state is not None:
            self._local_state = store.local_state
        self._handed_on = self._restarted = False
        # A disk may have room for an arrival, and none for the larger file that ends a visit.
        if store.local_state is not None or self.stamp.final:
            self._absence_timeouts = _FIRST_ABSENCE
            self._troubles.pop("disk", None)
        self._enter(Phase.HOLDING)
        if offer_ticket is not None:
            self._reply(offer_ticket, Verdict.STORED)

    def _local_state_for(self, copy: Copy) -> Buffer:
        """A rival that began with another schema has another model."""
        return self._local_state if copy.schema == self.copy.schema else b""

    def _on_store_failed(self, reason: str) -> None:
        assert self._saving is not None
        (_, offer_ticket), self._saving = self._saving, None
        self._troubles["disk"] = f"it cannot store the model: {reason}"
        self._absent_until_s = self._now_s + self._absence_timeouts * self.rules.failure_timeout_s
        self._absence_timeouts = min(2 * self._absence_timeouts, _LONGEST_ABSENCE)
        self._deadlines_s.append(self._absent_until_s)
        self._enter(Phase.IDLE)
        if offer_ticket is not None:
            self._reply(offer_ticket, Verdict.REFUSED, self._troubles["disk"])

    # Holding the walk

    def _move_on(self) -> None:
        journey = self.copy.journey
        if not self.has_quorum or self.rules.is_over(self.stamp) or self._has_rival():
            self._enter(Phase.IDLE)
        elif not journey.visited and not self._leaving:
            self._visit()
        elif not self.membership.all_barren:
            self._hand_on()
        if self._leaving and self.phase is Phase.HOLDING:
            self._enter(Phase.IDLE)

    def _has_rival(self) -> bool:
        """Two moving copies each look newer than the news of the other: one has to stop and ask."""
        stamps, mine = self.membership.stamps, self.stamp
        return self._saw_rival or any(stamps[peer].rivals(mine) for peer in self._view.reach)

    def _visit(self) -> None:
        restarts, limit = self.copy.journey.restarts, self.rules.max_visit_restarts
        if limit is not None and restarts > limit:
            self._skip_visit(f"its process ended {restarts} times in one visit (out of memory?)")
            self._move_on()
            return
        self._ticket += 1
        self._enter(Phase.VISITING)
        steps = self.rules.visit_steps(self.copy.journey, self._samples)
        self._effects.append(ev.Visit(self._ticket, self.copy, self._local_state, steps))

    def _skip_visit(self, reason: str) -> None:
        self._barren = True
        self._troubles["visit"] = reason
        self._keep(self.copy.journey.after_visit(self.me, 0))
        self.phase = Phase.HOLDING

    def _hand_on(self) -> None:
        journey, shares = self.copy.journey, self.graph.weights
        avoided = {peer: t for peer, t in self._avoid_until_s.items() if t > self._now_s}
        self._avoid_until_s = avoided
        row = {peer: p for peer, p in self._view.row.items() if peer not in avoided}
        if self._leaving or (len(row) == 1 and len(self._view.row) > 1):
            row.pop(self.me, None)
        if not row:
            self._deadlines_s += avoided.values()
            return
        receiver = next_peer(self.rules, row, self.me, shares, journey, len(avoided))
        if not self._rerouting and (avoided or not self._view.intact):
            planned = next_peer(self.rules, self.graph.rows[self.me], self.me, shares, journey)
            if planned != self.me and planned not in row:
                self._keep(journey := journey._replace(reroutes=journey.reroutes + 1))
        if receiver == self.me:
            self._visit()
            return
        outgoing = journey.after_hop(self.me)
        if self._rerouting:
            outgoing = outgoing._replace(stamp=outgoing.stamp.forked(self._random.getrandbits(32)))
        self._ticket += 1
        self._enter(Phase.SENDING)
        self._effects.append(ev.Send(self._ticket, receiver, self.copy._replace(journey=outgoing)))

    def _on_sent(self, sent: ev.Sent) -> None:
        self._getting_final.discard(sent.receiver)
        if sent.receipt.lead is not None:
            self.membership.merge_claim(sent.receipt.lead)
        if not self._awaits(Phase.SENDING, sent.ticket):
            return
        verdict, journey = sent.receipt.verdict, self.copy.journey
        self._rerouting = verdict in (Verdict.REFUSED, Verdict.UNKNOWN)
        self._handed_on = not self._rerouting
        if self._rerouting:
            self._avoid_until_s[sent.receiver] = self._now_s + self.rules.failure_timeout_s
        journey = journey.after_sending(sent.size_bytes)
        self._keep(journey._replace(reroutes=journey.reroutes + self._rerouting))
        self._enter(Phase.HOLDING if verdict is Verdict.REFUSED else Phase.IDLE)

    # Coming by the walk without a hand-off

    def _call_roll(self) -> None:
        membership, reach = self.membership, self._view.reach
        if self._leaving or not self.has_quorum:
            self._enter(Phase.IDLE)
            return
        if self.phase is Phase.IDLE:
            if not self._waited_enough():
                return
            self._enter(Phase.CALLING)
            self._asked = {}
        # A newcomer's answer may date from an old call, so it gets a new one. The others are not
        # asked again: under churn, some of them would always have just died.
        if newcomers := reach - self._asked.keys():
            membership.roll_call += 1
            self._asked |= dict.fromkeys(newcomers, membership.roll_call)
            self._publish()
        if all(membership.reports[peer].roll_call >= self._asked[peer] for peer in reach):
            self._take_walk()

    def _waited_enough(self) -> bool:
        if self._view.intact or (self.rules.wait_for_all and not self.membership.roll_call):
            return self._view.intact
        timeout_s = self.rules.failure_timeout_s
        awaited = self._view.reach != self.graph.members and not self.rules.stopped
        starting = awaited and not self.membership.begun
        warm_up_s = 0 if self._warm else _WARM_UP * timeout_s
        patience_s = self.rules.start_timeout_s if starting else warm_up_s
        if self._settled_s is None:
            self._settled_s = self._view_changed_s + _SETTLE * timeout_s
        ready_s = max(self._started_s + patience_s, self._settled_s)
        self._deadlines_s.append(ready_s)
        return self._now_s >= ready_s

    def _take_walk(self) -> None:
        journey = self.copy.journey
        walk_was_lost = self._handed_on or max(self.membership.stamps.values()) > self.stamp
        stamp = self.stamp.moved().forked(self._random.getrandbits(32))
        journey = journey._replace(
            stamp=stamp._replace(final=self.rules.is_over(stamp)),
            takeovers=journey.takeovers + walk_was_lost,
            restarts=journey.restarts + self._restarted,
        )
        self._saw_rival = False
        self._save(ev.Store(self.copy._replace(journey=journey)))

    # The final model

    def _send_final(self, receiver: int) -> None:
        lacks_it = self.membership.stamps.get(receiver, Stamp()) < self.stamp
        if self.stamp.final and lacks_it and receiver not in self._getting_final:
            self._getting_final.add(receiver)
            self._ticket += 1
            self._effects.append(ev.Send(self._ticket, receiver, self.copy))

    def _at_rest(self) -> bool:
        """No run is under way: it is over for all within reach, or has long been awaited."""
        if not self.membership.begun:
            return self._now_s >= self._view_changed_s + _QUIET * self.rules.failure_timeout_s
        stamps, mine = self.membership.stamps, self.stamp
        return mine.final and all(stamps[peer] == mine for peer in self._view.reach)
