"""How the whole network stands, as one peer knows it."""

from typing import Literal, TypedDict

from peer.protocol.node import Node, Phase

State = Literal["waiting", "running", "paused", "failed", "finished"]


class Status(TypedDict):
    peer: str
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


def state_of(node: Node) -> State:
    newest = node.membership.lead.stamp
    if newest.final:
        return "finished" if node.stamp == newest else "running"
    if not node.membership.begun:
        return "waiting"
    if not node.has_quorum:
        return "paused"
    return "failed" if node.membership.all_barren else "running"


def status_of(node: Node, model_sha256: str | None = None) -> Status:
    names, membership, journey = node.graph.names, node.membership, node.copy.journey
    reach, lead, state = membership.view.reach, membership.lead, state_of(node)
    troubles = {
        names[peer]: report.trouble
        for peer, report in sorted(membership.reports.items())
        if report.trouble
    }
    held = state in ("running", "paused", "failed") and not lead.stamp.final and node.present
    return Status(
        peer=names[node.me],
        state=state,
        reason=_reason(node, state),
        updates=lead.stamp.updates,
        total_updates=node.rules.updates,
        holder=names[lead.peer] if held else None,
        training=node.phase is Phase.VISITING,
        up=[name for peer, name in enumerate(names) if peer in reach],
        down=[name for peer, name in enumerate(names) if peer not in reach],
        troubles=troubles,
        visits=dict(zip(names, journey.visits, strict=True)),
        unseen=[name for name, count in zip(names, journey.visits, strict=True) if not count],
        hops=journey.hops,
        bytes_sent=journey.bytes_sent,
        reroutes=journey.reroutes,
        takeovers=journey.takeovers,
        model_sha256=model_sha256,
    )


def _reason(node: Node, state: State) -> str | None:
    members, rules = len(node.graph), node.rules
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
    return None
