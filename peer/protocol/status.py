"""How the whole network stands, as one peer knows it."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from peer.protocol.node import Node, Phase
from peer.protocol.values import Score

# The last two are a host's, which has no part in a walk then.
State = Literal["waiting", "running", "paused", "failed", "finished", "loading", "removed"]


class Metrics(TypedDict):
    """Each has `samples`, and the means over them."""

    overall: dict[str, float]
    peers: dict[str, dict[str, float]]


class Status(TypedDict):
    peer: str
    run: int
    edition: int  # of the charter
    state: State
    reason: str | None
    updates: int
    total_updates: int
    holder: str | None
    training: bool
    up: list[str]
    down: list[str]
    troubles: dict[str, str]
    # These come from this peer's own copy, so they lag until the run has finished.
    visits: dict[str, int]
    unseen: list[str]
    hops: int
    bytes_sent: int
    reroutes: int
    takeovers: int
    model_sha256: str | None
    schema: dict[str, Any] | None
    metrics: Metrics  # of the final model, from the peers that have tested it


def metrics_of(scores: Mapping[str, Score]) -> Metrics:
    peers = {name: {"samples": s.samples} | dict(s.means) for name, s in scores.items()}
    overall: dict[str, float] = {"samples": sum(score.samples for score in scores.values())}
    tested = [peer for peer in peers.values() if peer["samples"]]
    for name in tested[0] if tested else ():
        if name != "samples" and all(name in peer for peer in tested):
            overall[name] = sum(p[name] * p["samples"] for p in tested) / overall["samples"]
    return Metrics(overall=overall, peers=peers)


def all_have_tested(status: Status) -> bool:
    return status["metrics"]["peers"].keys() >= set(status["up"])


def state_of(node: Node) -> State:
    newest = node.membership.lead.stamp
    if newest.final:
        return "finished" if node.stamp == newest else "running"
    if not node.membership.begun:
        return "waiting"
    if not node.has_quorum:
        return "paused"
    return "failed" if node.membership.all_barren else "running"


def status_of(
    node: Node, model_sha256: str | None = None, run: int = 1, edition: int = 0
) -> Status:
    names, membership, members = node.graph.names, node.membership, sorted(node.graph.members)
    journey = node.copy.journey.among(len(names))
    reports = [membership.reports[peer] for peer in members if peer in membership.reports]
    reach, lead, state = membership.view.reach, membership.lead, state_of(node)
    troubles = {names[report.peer]: report.trouble for report in reports if report.trouble}
    scores = {names[r.peer]: r.score for r in reports if r.score and r.stamp == lead.stamp}
    held = state in ("running", "paused", "failed") and not lead.stamp.final and node.present
    return Status(
        peer=names[node.me],
        run=run,
        edition=edition,
        state=state,
        reason=_reason(node, state),
        updates=lead.stamp.updates,
        total_updates=node.rules.updates,
        holder=names[lead.peer] if held else None,
        training=node.phase is Phase.VISITING,
        up=[names[peer] for peer in members if peer in reach],
        down=[names[peer] for peer in members if peer not in reach],
        troubles=troubles,
        visits={
            name: journey.visits[peer]
            for peer, name in enumerate(names)
            if journey.visits[peer] or peer in node.graph.members
        },
        unseen=[names[peer] for peer in members if not journey.visits[peer]],
        hops=journey.hops,
        bytes_sent=journey.bytes_sent,
        reroutes=journey.reroutes,
        takeovers=journey.takeovers,
        model_sha256=model_sha256,
        schema=json.loads(node.copy.schema or "null"),
        metrics=metrics_of(scores),
    )


def _reason(node: Node, state: State) -> str | None:
    members, rules = len(node.graph.members), node.rules
    reached = f"{len(node.membership.view.reach)} of {members} peers are within reach"
    needed = int(rules.quorum * members) + 1
    if not node.present:
        cause = node.membership.own.trouble or "it is shutting down"
        return f"this peer stands aside, so ask another: {cause}"
    match state:
        case "waiting":
            return (
                f"{reached}; the walk starts with all of them, "
                f"or with {needed} after {rules.start_timeout_s:g} s"
            )
        case "paused":
            return f"{reached}; the walk needs {needed}, and goes on when they are back"
        case "failed":
            cause = node.membership.reports[node.membership.lead.peer].trouble
            return f"the visit fails on every peer within reach: {cause}"
        case "running" if node.membership.lead.stamp.final:
            return "training is over, and this peer is fetching the final model"
        case "finished" if node.stamp.updates < rules.updates:
            return "the operator stopped the run"
    return None
