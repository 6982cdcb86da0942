"""Carries out the protocol's effects on a virtual clock, as the daemon does on a real one."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from orchestrator.virtual.disk import PowerCutError, VirtualDisk
from peer.protocol import events as ev
from peer.protocol.graph import Graph
from peer.protocol.node import Node
from peer.protocol.values import STALL_TIMEOUTS, Buffer, Copy, Journey, Receipt, Rules, Verdict
from peer.store import StateStore

Action = Callable[[], None]
Trainer = Callable[[int, ev.Visit], ev.Visited | ev.VisitFailed]
# From sender, receiver and copy to the copy as it arrives, and the bytes that it took.
Carrier = Callable[[int, int, Copy], tuple[Copy, int]]
STRAGGLE_S = 25.0
_STORE_S = 0.002


@dataclass
class Links:
    """How the network treats a message. A hand-off and its receipt are one message each."""

    delay_s: float = 0.001
    jitter_s: float = 0.0  # which also reorders
    loss: float = 0.0
    duplication: float = 0.0
    stragglers: float = 0.0  # the share that is held up for as much as `STRAGGLE_S`
    cut: set[tuple[int, int]] = field(default_factory=set)  # (from, to)
    # A killed process refuses connections at once; a host without power says nothing.
    refuse_when_down: bool = True


@dataclass
class Host:
    disk: VirtualDisk = field(default_factory=VirtualDisk)
    node: Node | None = None
    backlog: list[Action] | None = None  # while frozen
    effects_until_crash: int | None = None
    timer: ev.SetTimer | None = None
    visit: ev.Visit | None = None
    visit_began_s: float = 0.0
    sends: dict[int, ev.Send] = field(default_factory=dict)
    sent_bytes: dict[int, int] = field(default_factory=dict)
    offers: dict[int, Callable[[Receipt], None]] = field(default_factory=dict)

    @property
    def store(self) -> StateStore:
        return StateStore(self.disk, run="virtual")


class Watcher:
    """Sees everything, to check or to transcribe it."""

    def stepped(self, peer: int, event: ev.Event, effects: list[ev.Effect]) -> None: ...
    def happened(self, peer: int, what: str) -> None: ...


class VirtualNetwork:
    def __init__(
        self,
        graph: Graph,
        rules: Rules,
        initial: Buffer,
        train: Trainer,
        update_s: float,
        seed: int,
    ) -> None:
        self.graph, self.rules = graph, rules
        self.hosts = [Host() for _ in graph.names]
        self.shard_sizes = [1] * len(graph)
        self.links = Links()
        self.watchers: list[Watcher] = []
        self.now_s = 0.0
        self.final_bytes_sent = 0
        self.updates_cut_short = 0  # in visits that never ended
        self.carry: Carrier = lambda sender, receiver, copy: (copy, len(copy.weights))
        self.on_crash: Callable[[int], None] = lambda peer: None
        self._initial = Copy(Journey.start(len(graph)), initial)
        self._train, self._update_s = train, update_s
        self._chance = random.Random(seed)
        self._agenda: list[tuple[float, int, Action]] = []
        self._serial = itertools.count()

    def after(self, delay_s: float, action: Action) -> None:
        self.at(self.now_s + delay_s, action)

    def at(self, time_s: float, action: Action) -> None:
        heapq.heappush(self._agenda, (max(time_s, self.now_s), next(self._serial), action))

    def run(self, until_s: float, done: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether `done` came true in time."""
        while not done():
            if not self._agenda or self._agenda[0][0] > until_s:
                self.now_s = until_s
                return False
            self.now_s, _, action = heapq.heappop(self._agenda)
            action()
        return True

    # What can befall a host

    def start(self, peer: int) -> None:
        host = self.hosts[peer]
        if host.node is None:
            saved = host.store.load()
            state = ev.Store(saved.copy or self._initial, saved.local_state)
            entropy = self._chance.getrandbits(64)
            samples = self.shard_sizes[peer]
            host.node = Node(self.graph, peer, self.rules, samples, state, entropy, self.now_s)
            self._tell(peer, "starts")
            self.deliver(peer, ev.Tick())

    def crash(self, peer: int) -> None:
        host = self.hosts[peer]
        if host.node is not None:
            self._cut_visit_short(host)
            host.disk.lose_power(self._chance)
            self.hosts[peer] = Host(host.disk)
            self._tell(peer, "stops")
            self.on_crash(peer)

    def wipe(self, peer: int) -> None:
        self.crash(peer)
        self.hosts[peer] = Host()
        self._tell(peer, "loses its disk")

    def freeze(self, peer: int) -> None:
        host = self.hosts[peer]
        if host.node is not None and host.backlog is None:
            host.backlog = []
            self._tell(peer, "freezes")

    def thaw(self, peer: int) -> None:
        host = self.hosts[peer]
        if host.backlog is not None:
            backlog, host.backlog = host.backlog, None
            self._tell(peer, "wakes")
            for action in backlog:
                self._on(peer, host, action)

    def _tell(self, peer: int, what: str) -> None:
        for watcher in self.watchers:
            watcher.happened(peer, what)

    # Events and effects

    def deliver(self, peer: int, event: ev.Event) -> None:
        host = self.hosts[peer]
        if host.node is None:
            return
        if host.backlog is not None:
            host.backlog.append(partial(self.deliver, peer, event))
            return
        effects = host.node.handle(event, self.now_s)
        left = host.effects_until_crash
        dies = left is not None and left < len(effects)
        if left is not None:
            host.effects_until_crash = left - len(effects)
            del effects[left:]
        for watcher in self.watchers:
            watcher.stepped(peer, event, effects)
        for effect in effects:
            self._carry_out(peer, host, effect)
        if dies:
            self.crash(peer)

    def _on(self, peer: int, host: Host, action: Action) -> None:
        """Runs the action if this life of the peer goes on, and once it is awake."""
        if self.hosts[peer] is host:
            if host.backlog is None:
                action()
            else:
                host.backlog.append(action)

    def _later(self, peer: int, host: Host, delay_s: float, action: Action) -> None:
        self.after(delay_s, partial(self._on, peer, host, action))

    def _carry_out(self, peer: int, host: Host, effect: ev.Effect) -> None:
        match effect:
            case ev.Beat():
                heard = ev.Heard(peer, effect.heartbeat)
                self._transmit(peer, effect.receiver, partial(self.deliver, effect.receiver, heard))
            case ev.SetTimer():
                host.timer = effect
                self.at(effect.at_s, partial(self._ring, peer, effect))
            case ev.Store():
                self._later(peer, host, _STORE_S, partial(self._commit, peer, effect))
            case ev.Visit():
                host.visit, host.visit_began_s = effect, self.now_s
                duration_s = effect.steps * self._update_s
                self._later(peer, host, duration_s, partial(self._end_visit, peer, effect))
            case ev.CancelVisit():
                self._cut_visit_short(host)
            case ev.Send():
                self._send(peer, host, effect)
            case ev.Reply():
                host.offers.pop(effect.ticket)(effect.receipt)
            case ev.Disconnect():
                for send in host.sends.values():
                    if send.receiver == effect.peer:
                        self._later(peer, host, 0, partial(self._give_up, peer, send))
            case ev.Exit():
                self.crash(peer)

    def _ring(self, peer: int, timer: ev.SetTimer) -> None:
        if self.hosts[peer].timer is timer:
            self.deliver(peer, ev.Tick())

    def _commit(self, peer: int, store: ev.Store) -> None:
        try:
            self.hosts[peer].store.commit(store, layout=b"")
        except PowerCutError:
            self.crash(peer)
        except OSError as error:
            self.deliver(peer, ev.StoreFailed(str(error.strerror)))
        else:
            self.deliver(peer, ev.Stored())

    def _end_visit(self, peer: int, visit: ev.Visit) -> None:
        if self.hosts[peer].visit is visit:
            self.hosts[peer].visit = None
            self.deliver(peer, self._train(peer, visit))

    def _cut_visit_short(self, host: Host) -> None:
        if host.visit is not None:
            done = int((self.now_s - host.visit_began_s) / self._update_s)
            self.updates_cut_short += min(done, host.visit.steps)
            host.visit = None

    def _transmit(self, sender: int, receiver: int, arrive: Action) -> None:
        links, chance = self.links, self._chance.random
        if (sender, receiver) not in links.cut and chance() >= links.loss:
            for _ in range(1 + (chance() < links.duplication)):
                jitter_s = STRAGGLE_S if chance() < links.stragglers else links.jitter_s
                self.after(links.delay_s + jitter_s * chance(), arrive)

    def _send(self, sender: int, host: Host, send: ev.Send) -> None:
        receiver = send.receiver
        host.sends[send.ticket] = send

        def answer(receipt: Receipt) -> None:
            conclude = partial(self._conclude, sender, send, receipt)
            self._transmit(receiver, sender, partial(self._on, sender, host, conclude))

        def arrive() -> None:
            if self.hosts[receiver].node is not None:
                copy, size_bytes = self.carry(sender, receiver, send.copy)
                if send.ticket in host.sends:
                    host.sent_bytes[send.ticket] = size_bytes
                self.final_bytes_sent += size_bytes * copy.journey.stamp.final
                ticket = next(self._serial)
                self.hosts[receiver].offers[ticket] = answer
                journey = copy.journey.after_sending(size_bytes)
                self.deliver(receiver, ev.Offered(ticket, copy._replace(journey=journey)))
            elif self.links.refuse_when_down:
                answer(Receipt(Verdict.REFUSED))

        self._transmit(sender, receiver, arrive)
        stall_s = STALL_TIMEOUTS * self.rules.failure_timeout_s
        self._later(sender, host, stall_s, partial(self._give_up, sender, send))

    def _give_up(self, sender: int, send: ev.Send) -> None:
        self._conclude(sender, send, Receipt(Verdict.UNKNOWN))

    def _conclude(self, sender: int, send: ev.Send, receipt: Receipt) -> None:
        host = self.hosts[sender]
        if host.sends.pop(send.ticket, None):
            size_bytes = host.sent_bytes.pop(send.ticket, 0)
            self.deliver(sender, ev.Sent(send.ticket, send.receiver, receipt, size_bytes))
