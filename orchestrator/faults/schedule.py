"""One seed, one schedule: a network, a storm of faults, the healing, and the run's end."""

import random
from collections.abc import Callable
from functools import partial

from orchestrator.faults.promises import INITIAL_WEIGHTS, Promises, require
from orchestrator.faults.transcript import Transcript
from orchestrator.topology import build_graph
from orchestrator.virtual.network import Links, VirtualNetwork
from peer.protocol import events as ev
from peer.protocol.graph import Graph
from peer.protocol.node import Phase
from peer.protocol.values import STALL_TIMEOUTS, Rules, Stamp
from peer.settings import BUILT_IN_TOPOLOGIES, WALKS, Settings

LARGE_EVERY = 100
_LARGE_PEERS = 50
_TIMEOUT_S = 10.0
_LOCAL_STEPS = 5
# Once healed: the time for a stalled transfer to end, and for a death to be noticed.
_CONVERGENCE_S = (STALL_TIMEOUTS + 1) * _TIMEOUT_S
_ENDING_S = 900.0


def _random_graph(chance: random.Random, large: bool) -> tuple[str, Graph]:
    # A complete graph of 50 has nothing that one of 8 lacks, at 40 times the heartbeats.
    kinds = [kind for kind in BUILT_IN_TOPOLOGIES if not (large and kind == "complete")]
    kind = chance.choice([*kinds, "tree"])
    size = _LARGE_PEERS if large else chance.randint(2, 8)
    if kind == "expander":
        size = max(4, size + size % 2)
    if kind != "tree":
        return kind, build_graph(Settings(topology=kind, peers=size, seed=chance.getrandbits(16)))
    edges = [{child, chance.randrange(child)} for child in range(1, size)]
    successors = [
        frozenset(p for e in edges if peer in e for p in e - {peer}) for peer in range(size)
    ]
    return kind, Graph(tuple(f"peer-{i}" for i in range(size)), tuple(successors), (1.0,) * size)


class Schedule:
    def __init__(self, seed: int, transcribe: bool = False) -> None:
        self._chance = chance = random.Random(seed)
        self.kind, graph = _random_graph(chance, large=seed % LARGE_EVERY == LARGE_EVERY - 1)
        self._peers = range(len(graph))
        self._storm_s = chance.uniform(20, 90)
        self._visit_s = visit_s = chance.choice([0.5, 1.0, 3.0, 15.0])
        # Some runs would end in the storm, some long after it.
        visits = 2 + int(chance.uniform(0.1, 1) * (self._storm_s + _CONVERGENCE_S) / visit_s)
        rules = Rules(
            updates=visits * _LOCAL_STEPS - chance.randrange(_LOCAL_STEPS),
            local_steps=_LOCAL_STEPS,
            seed=seed,
            failure_timeout_s=_TIMEOUT_S,
            start_timeout_s=20.0,
            bridge=chance.random() < 0.9,
            walk=WALKS[seed % len(WALKS)],
        )
        self._promises = promises = Promises(len(graph))
        self.network = promises.network = VirtualNetwork(
            graph, rules, INITIAL_WEIGHTS, promises.train, visit_s / _LOCAL_STEPS, seed
        )
        self.transcript = Transcript(self.network)
        self.network.watchers = [self.transcript, promises] if transcribe else [promises]
        self.transcript.note(f"{self.kind} of {len(graph)}, visits of {visit_s} s, {rules}")
        self._stormy = True
        self._absent_until_s = 0.0

    def play(self) -> None:
        """Raises `BrokenPromiseError` at the first step that breaks one."""
        self._one_death()
        self._storm()
        newest = self._heal()
        network, self._promises.calm_from_s = self.network, self._calm_from_s()
        nodes = [host.node for host in network.hosts if host.node]
        length_s = self._promises.calm_from_s + _ENDING_S
        while not (nodes[0].stamp.final and all(n.stamp == nodes[0].stamp for n in nodes)):
            require(network.now_s < length_s, "2, 5: once healed, the run ends for every peer")
            network.run(network.now_s + 1)
        require(nodes[0].stamp >= newest, "5: all settle on the first final model in the order")
        for host in network.hosts:
            stored = host.store.load().copy
            require(
                stored is not None and stored.weights == nodes[0].copy.weights,
                "5: every peer has the final model on its disk",
            )

    def _calm_from_s(self) -> float:
        return max(self.network.now_s, self._absent_until_s) + _CONVERGENCE_S

    def _one_death(self) -> None:
        """Some schedules open on timely links, where promise 2 sets a deadline."""
        chance, network = self._chance, self.network
        if chance.random() > 0.3 or len(self._peers) < 3 or not network.rules.bridge:
            return
        network.links = Links(chance.uniform(0, 0.05), refuse_when_down=chance.random() < 0.5)
        for peer in self._peers:
            network.at(chance.random(), partial(network.start, peer))

        def visits() -> dict[int, int]:
            hosts = enumerate(network.hosts)
            return {p: h.visit.copy.journey.stamp.updates for p, h in hosts if h.visit}

        network.run(chance.uniform(0, 15))
        if network.run(network.now_s + _TIMEOUT_S, lambda: bool(visits())):
            holder, updates = min(visits()), self._promises.handed_off_updates
            self.transcript.note(f"FAULT: the holder dies ({network.graph.names[holder]})")
            network.crash(holder)
            resumed = network.run(network.now_s + 2 * _TIMEOUT_S, lambda: bool(visits()))
            require(resumed, "2: the walk outlives its holder, within two failure timeouts")
            require(
                list(visits().values()) == [updates], "1: the walk resumes from the last hand-off"
            )

    def _storm(self) -> None:
        chance, network = self._chance, self.network
        network.links = Links(
            delay_s=chance.choice([0.001, 0.05, 0.3]),
            jitter_s=chance.choice([0.0, 0.05, 2.0]),
            loss=chance.choice([0.0, 0.0, 0.05, chance.uniform(0, 0.3), 0.3]),
            stragglers=chance.choice([0.0, 0.1]),
            duplication=chance.choice([0.0, 0.2]),
            refuse_when_down=chance.random() < 0.5,
        )
        self.transcript.note(str(network.links))
        network.on_crash = lambda peer: self._for_a_while(partial(network.start, peer))
        for peer in self._peers:
            late_s = chance.choice([0, 0, 0, 0, 0, 30]) * chance.random()
            network.after(
                min(late_s + chance.random(), self._storm_s), partial(network.start, peer)
            )
        for _ in range(chance.randint(1, 6 + len(self._peers) // 2)):
            network.after(chance.uniform(0, self._storm_s), self._strike)
        end_s = network.now_s + self._storm_s
        last_visits = network.rules.updates - 2 * _LOCAL_STEPS
        if network.run(end_s, lambda: self._promises.handed_off_updates >= last_visits):
            # The end of a run is short, and random times would mostly miss it.
            for _ in range(3):
                network.after(chance.uniform(0, 2 * self._visit_s), self._strike)
            network.run(network.now_s + 2 * self._visit_s + 3 * _TIMEOUT_S)
        network.run(max(end_s, network.now_s))

    def _for_a_while(self, undo: Callable[[], None]) -> None:
        """A while is often near the failure timeout, where the races are."""
        duration_s = self._chance.choice([1, 12, 12, 60]) * self._chance.uniform(0.5, 1.5)
        self.network.after(duration_s, lambda: undo() if self._stormy else None)

    def _victim(self) -> int:
        hosts = self.network.hosts
        busy = [p for p in self._peers if (n := hosts[p].node) and n.phase is not Phase.IDLE]
        return self._chance.choice(busy if busy and self._chance.random() < 0.6 else self._peers)

    def _strike(self) -> None:
        chance, network, peer = self._chance, self.network, self._victim()
        host = network.hosts[peer]
        fault = chance.choice(
            [
                "kill",
                "crash between effects",
                "crash in a write",
                "freeze",
                "split",
                "one-way split",
            ]
            * 2
            + ["blackout", "wipe", "leave", "full disk", "failing visits", "cut a link"]
        )
        self.transcript.note(f"FAULT: {fault} ({network.graph.names[peer]})")
        match fault:
            case "kill":
                network.crash(peer)
            case "crash between effects":
                host.effects_until_crash = chance.randrange(12)
            case "crash in a write":
                host.disk.operations_until_cut = chance.randrange(8)
            case "blackout":
                for each in self._peers:
                    network.crash(each)
            case "wipe":
                network.wipe(peer)
            case "leave":
                network.deliver(peer, ev.Leave())
                network.after(
                    7, lambda: network.crash(peer) if network.hosts[peer] is host else None
                )
                self._absent_until_s = max(self._absent_until_s, network.now_s + 7)
            case "freeze":
                network.freeze(peer)
                self._for_a_while(partial(network.thaw, peer))
            case "full disk":
                host.disk.full = True
                self._for_a_while(partial(setattr, host.disk, "full", False))
            case "failing visits":
                self._promises.failing.add(peer)
                self._for_a_while(partial(self._promises.failing.discard, peer))
            case _:
                self._cut(peer, fault)

    def _cut(self, peer: int, fault: str) -> None:
        chance, links = self._chance, self.network.links
        if fault == "cut a link":
            side, rest = {peer}, {chance.choice(sorted(self.network.graph.neighbours[peer]))}
        else:
            side = {peer, *chance.sample(self._peers, chance.randrange(len(self._peers)))}
            rest = set(self._peers) - side
        if chance.random() < 0.5:
            side, rest = rest, side
        cut = {(a, b) for a in side for b in rest}
        if fault != "one-way split":
            cut |= {(b, a) for a, b in cut}
        self.transcript.note(f"       from {sorted(side)} to {sorted(rest)}")
        links.cut |= cut
        self._for_a_while(partial(links.cut.difference_update, cut))

    def _heal(self) -> Stamp:
        """Returns the newest stamp that any peer then holds."""
        network, self._stormy = self.network, False
        self.transcript.note("HEALED")
        network.links = Links(delay_s=0.01)
        self._promises.failing.clear()
        network.on_crash = lambda peer: network.after(0, partial(network.start, peer))
        for peer, host in enumerate(network.hosts):
            host.effects_until_crash = host.disk.operations_until_cut = None
            host.disk.full = False
            # As its operator would, restart a peer whose disk or task was mended.
            if host.node and host.node.membership.own.trouble:
                network.crash(peer)
            network.thaw(peer)
            network.start(peer)
        network.run(max(network.now_s, self._absent_until_s) + 0.1)
        return max(host.node.stamp for host in network.hosts if host.node)
