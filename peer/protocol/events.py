"""What can happen to a peer (events), and what it asks for in return (effects).

A ticket ties an answer to its request. Every `Store`, `Visit` and `Send` is answered once,
except a cancelled visit.
"""

from typing import NamedTuple

from peer.protocol.graph import Graph
from peer.protocol.values import Buffer, Copy, Heartbeat, Receipt, Score, Stamp


class Tick(NamedTuple):
    """The peer has started, or its timer has run out."""


class Heard(NamedTuple):
    sender: int
    heartbeat: Heartbeat


class Offered(NamedTuple):
    """A whole, checked model has arrived, and its sender waits for a `Reply`."""

    ticket: int
    copy: Copy


class Stored(NamedTuple):
    """The pending `Store` would now survive a power cut."""


class StoreFailed(NamedTuple):
    reason: str


class Visited(NamedTuple):
    ticket: int
    weights: Buffer
    local_state: Buffer
    grain: bytes = b""
    gradient_norm: float = 0.0
    schema: bytes = b""


class VisitFailed(NamedTuple):
    ticket: int
    reason: str


class Sent(NamedTuple):
    ticket: int
    receiver: int
    receipt: Receipt
    size_bytes: int


class Noticed(NamedTuple):
    """Something that `status` should tell. An empty text withdraws the topic."""

    topic: str
    text: str


class Scored(NamedTuple):
    """The final model with this stamp has been tested."""

    stamp: Stamp
    score: Score


class Amended(NamedTuple):
    """The operator has changed the graph, or stopped the run.

    It comes before any heartbeat from a peer that knows of it.
    """

    graph: Graph
    stopped: bool


class Leave(NamedTuple):
    """The operator wants this peer to stop."""

    after_visit: bool = False


Event = (
    Tick
    | Heard
    | Offered
    | Stored
    | StoreFailed
    | Visited
    | VisitFailed
    | Sent
    | Noticed
    | Scored
    | Amended
    | Leave
)


class Store(NamedTuple):
    """Commit the copy, and with it the optimizer state of the visit that made it, if given."""

    copy: Copy
    local_state: Buffer | None = None


class Reply(NamedTuple):
    ticket: int
    receipt: Receipt


class Visit(NamedTuple):
    ticket: int
    copy: Copy
    local_state: Buffer
    steps: int


class CancelVisit(NamedTuple):
    pass


class Send(NamedTuple):
    ticket: int
    receiver: int
    copy: Copy


class Beat(NamedTuple):
    receiver: int
    heartbeat: Heartbeat


class Disconnect(NamedTuple):
    """The link is dead: drop the connections to that peer, and any transfer on them."""

    peer: int


class SetTimer(NamedTuple):
    """Replaces the one timer."""

    at_s: float


class Exit(NamedTuple):
    pass


Effect = Store | Reply | Visit | CancelVisit | Send | Beat | Disconnect | SetTimer | Exit
