"""From a row of the transition matrix to the next peer. Every walk keeps the matrix's shares."""

import random
from collections.abc import Sequence

from peer.protocol.graph import Row
from peer.protocol.values import Journey, Rules

_REPULSION = 10


def next_peer(
    rules: Rules, row: Row, me: int, shares: Sequence[float], journey: Journey, attempt: int = 0
) -> int:
    """Depends on its arguments alone, so every process and every restart draws alike."""
    if rules.walk == "non-backtracking":
        row = non_backtracking(row, me, journey.previous)
    elif rules.walk == "self-repellent":
        row = self_repellent(row, shares, journey.among(len(shares)))
    generator = random.Random(f"{rules.seed}/{journey.turn}/{attempt}")
    return generator.choices(list(row), list(row.values()))[0]


def non_backtracking(row: Row, me: int, previous: int) -> Row:
    """Moves the chance of stepping back to the other neighbours, as far as the shares allow.

    It proposes one of the others, and accepts by Metropolis-Hastings. Where neighbours are equally
    likely it always accepts. The chance of staying is left as it is.
    """
    moves = {peer: p for peer, p in row.items() if peer != me}
    if previous not in moves or len(moves) == 1:
        return row
    leaving = sum(moves.values())
    back = moves.pop(previous)
    onward = {peer: p * leaving / (leaving - min(back, p)) for peer, p in moves.items()}
    return row | onward | {previous: max(0.0, leaving - sum(onward.values()))}


def self_repellent(row: Row, shares: Sequence[float], journey: Journey) -> Row:
    """Prefers the peers that are behind their share.

    Failed visits count, or two peers without data would keep the walk between them for good.
    """
    load = {peer: (1 + journey.visits[peer] + journey.skips[peer]) / shares[peer] for peer in row}
    least = min(load.values())
    return {peer: p * (least / load[peer]) ** _REPULSION for peer, p in row.items()}
