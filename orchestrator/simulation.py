"""`rwpeer simulate`: the same walk in one process, without sockets."""

import contextlib
from functools import partial

from orchestrator.checkpoint import Checkpoint, Position
from orchestrator.experiment import Experiment, Outcome
from orchestrator.rounds.conductor import play_rounds
from orchestrator.run_folder import CHECKPOINT_FOLDER
from orchestrator.virtual.disk import VirtualDisk
from orchestrator.virtual.network import Carrier, VirtualNetwork
from peer.errors import RunError
from peer.learning.learner import VisitError
from peer.learning.trainer import Trained
from peer.protocol import events as ev
from peer.protocol.node import Node
from peer.protocol.status import status_of
from peer.protocol.values import Copy
from peer.protocol.walks import next_peer
from peer.records import Visitor, recorded_visit
from peer.wire.codec import LacksBaseError

_PATIENCE_TIMEOUTS = 100


def simulate(experiment: Experiment) -> Outcome:
    experiment.learner.data.start_workers()
    if experiment.plan.settings.in_rounds:
        return play_rounds(experiment)
    return _with_outages(experiment) if experiment.plan.outages else _undisturbed(experiment)


def _visit(experiment: Experiment, peer: int, visit: ev.Visit) -> Trained:
    visitor = Visitor(experiment.plan.graph.names[peer], peer, peer, None, is_simulated=True)
    trained = recorded_visit(
        experiment.learner, experiment.journal.write, visitor, visit, lambda: None
    )
    experiment.catch_up()
    return trained


def _carrier(experiment: Experiment, disks: list[VirtualDisk]) -> Carrier:
    """Codes every hop as the daemons do. Decoding it would only give the same bits again."""
    peers = [experiment.learner.codecs(disk) for disk in disks]

    def carry(sender: int, receiver: int, copy: Copy) -> tuple[Copy, int]:
        codecs = {end: peers[end].of(copy.schema) for end in (sender, receiver)}
        for packet in codecs[sender].packets(receiver, copy):
            with contextlib.suppress(LacksBaseError):
                codecs[receiver].base(sender, packet.label)
                break
        for end, other in ((sender, receiver), (receiver, sender)):
            codecs[end].remember(other, packet.label, packet.weights)
            codecs[end].settle(other, packet.label)
        return packet.arriving, len(packet.payload)

    return carry


def _undisturbed(experiment: Experiment) -> Outcome:
    """Without faults the protocol comes down to this loop, whatever the number of peers."""
    graph, rules = experiment.plan.graph, experiment.plan.settings.rules
    disks = [VirtualDisk() for _ in graph.names]
    now = Position(experiment.learner.first_copy(), disks)
    checkpoint = Checkpoint(experiment.folder.path / CHECKPOINT_FOLDER, experiment.folder.run)
    now.restore(checkpoint.load())
    carry = _carrier(experiment, disks)
    while True:
        holder, copy = now.peer, _after_visit(experiment, now)
        journey = copy.journey
        if journey.stamp.updates == rules.updates:
            experiment.journal.write("final_sent", size_bytes=(len(graph) - 1) * len(copy.weights))
            return Outcome(copy, now.troubles)
        now.peer = next_peer(rules, graph.rows[holder], holder, graph.weights, journey)
        if now.peer != holder:
            leaving = copy._replace(journey=journey.after_hop(holder))
            copy, size_bytes = carry(holder, now.peer, leaving)
            copy = copy._replace(journey=copy.journey.after_sending(size_bytes))
        now.copy = copy
        checkpoint.save_if_due(now.saved)


def _after_visit(experiment: Experiment, now: Position) -> Copy:
    peer, journey, names = now.peer, now.copy.journey, experiment.plan.graph.names
    samples = experiment.learner.data.shard_sizes[peer]
    steps = experiment.plan.settings.rules.visit_steps(journey, samples)
    try:
        trained = _visit(
            experiment, peer, ev.Visit(0, now.copy, now.local_states.get(peer, b""), steps)
        )
    except VisitError as error:
        now.troubles[names[peer]] = str(error)
        if len(now.troubles) == len(names):
            raise RunError(f"The visit fails on every peer: {error}") from None
        return now.copy._replace(journey=journey.after_visit(peer, 0))
    now.troubles.pop(names[peer], None)
    now.local_states[peer] = trained.local_state
    journey = journey.after_visit(peer, steps, samples, trained.gradient_norm)
    return Copy(journey, trained.weights, trained.grain, trained.schema)


def _with_outages(experiment: Experiment) -> Outcome:
    """The real protocol, on a virtual clock."""
    settings, graph, outages = (
        experiment.plan.settings,
        experiment.plan.graph,
        experiment.plan.outages,
    )

    def train(peer: int, visit: ev.Visit) -> ev.Visited | ev.VisitFailed:
        try:
            trained = _visit(experiment, peer, visit)
        except VisitError as error:
            return ev.VisitFailed(visit.ticket, str(error))
        return trained.as_event(visit)

    rules = settings.rules._replace(max_visit_restarts=None)
    network = VirtualNetwork(
        graph,
        rules,
        experiment.learner.blueprint().initial,
        train,
        settings.simulated_update_s,
        settings.seed,
    )
    network.carry = _carrier(experiment, [VirtualDisk() for _ in graph.names])
    network.shard_sizes = experiment.learner.data.shard_sizes

    def nodes() -> list[Node]:
        return [host.node for host in network.hosts if host.node]

    def newest() -> Node:
        return max(nodes(), key=lambda node: node.stamp, default=first)

    for peer in range(len(graph)):
        network.start(peer)
    first = nodes()[0]
    network.run(
        settings.start_timeout_s + settings.failure_timeout_s, lambda: first.stamp.moves > 0
    )

    began_s = progress_s = network.now_s
    sizes = experiment.learner.data.shard_sizes
    longest_steps = settings.local_steps * max(sizes) * len(sizes) / sum(sizes)
    visit_s = longest_steps * settings.simulated_update_s
    patience_s = outages.longest_wait_s + _PATIENCE_TIMEOUTS * (
        settings.failure_timeout_s + visit_s
    )
    changes, computed = outages.changes(), 0
    change = next(changes, None)
    while not newest().stamp.final:
        step_end_s = network.now_s + 1
        while change and began_s + change.at_s <= step_end_s:
            befall = network.start if change.up else network.crash
            network.at(began_s + change.at_s, partial(befall, change.peer))
            change = next(changes, None)
        network.run(step_end_s)
        if experiment.tally.visit.get("updates", 0) != computed:
            computed, progress_s = experiment.tally.visit["updates"], network.now_s
        status = status_of(newest())
        if outages.cannot_mend(status) or network.now_s > progress_s + patience_s:
            raise RunError(f"The run cannot go on: {status['reason']}")
    simulated_s = network.now_s - began_s

    for peer in set(range(len(graph))) - outages.for_good:
        network.start(peer)
    network.run(
        network.now_s + _PATIENCE_TIMEOUTS * settings.failure_timeout_s,
        lambda: len({n.stamp for n in nodes()}) == 1,
    )
    experiment.tally.updates_computed += network.updates_cut_short
    experiment.journal.write("final_sent", size_bytes=network.final_bytes_sent)
    return Outcome(newest().copy, status_of(newest())["troubles"], round(simulated_s, 3))
