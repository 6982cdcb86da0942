"""The values that peers keep and exchange. Peers are numbered by their place among the members."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

PROTOCOL_VERSION = 1
MAX_TROUBLE_CHARS = 400
MAX_METRICS, MAX_METRIC_CHARS = 128, 64
# A transfer in which nothing moves for this many failure timeouts is given up.
STALL_TIMEOUTS = 3
# Bytes that may be as large as a model. Nobody changes them once they are handed on.
Buffer = bytes | memoryview


class Rules(NamedTuple):
    """The settings that the protocol obeys."""

    updates: int
    local_steps: int
    seed: int
    failure_timeout_s: float
    start_timeout_s: float
    quorum: float = 0.5
    bridge: bool = True
    walk: str = "markov"
    # A visit that keeps killing a supervised process must not hold the walk for good.
    max_visit_restarts: int | None = 2
    # Whether the walk starts, or resumes after all have stopped, only with every member.
    wait_for_all: bool = False
    # Whether a visit's length follows the peer's share of the data, with a mean of `local_steps`.
    steps_by_size: bool = False
    stopped: bool = False  # by the operator

    def is_over(self, stamp: Stamp) -> bool:
        return self.stopped or stamp.updates >= self.updates

    def visit_length(self, journey: Journey, samples: int) -> float:
        """The updates that a peer with that many samples is due."""
        if not (self.steps_by_size and samples):
            return self.local_steps
        mean_samples = (journey.samples + samples) / (sum(journey.visits) + 1)
        return self.local_steps * samples / mean_samples

    def visit_steps(self, journey: Journey, samples: int) -> int:
        """Those of the next visit. The last may be short."""
        steps = max(1, round(self.visit_length(journey, samples)))
        return min(steps, self.updates - journey.stamp.updates)


class Stamp(NamedTuple):
    """A copy's place in the total order of copies: the greater stamp wins."""

    updates: int = 0
    final: bool = False
    moves: int = 0  # visits, hops and takeovers, so that each of them makes a newer copy
    fork_updates: int = 0  # where this branch began
    branch: int = 0  # drawn anew wherever a second copy might live on

    def moved(self, steps: int = 0) -> Stamp:
        return self._replace(updates=self.updates + steps, moves=self.moves + 1)

    def forked(self, branch: int) -> Stamp:
        return self._replace(fork_updates=self.updates, branch=branch)

    def rivals(self, mine: Stamp) -> bool:
        """Whether this copy was trained beside `mine`, rather than before it."""
        return self.branch != mine.branch and self.updates > mine.fork_updates


class Journey(NamedTuple):
    """The counters that go with the weights."""

    stamp: Stamp
    visits: tuple[int, ...]  # per peer, those that made an update
    skips: tuple[int, ...]  # and those that made none
    hops: int = 0
    bytes_sent: int = 0
    reroutes: int = 0
    takeovers: int = 0
    previous: int = 0  # the peer that handed it on last
    samples: int = 0  # the sum, over `visits`, of the visited peer's number of samples
    gradient_norm: float = 0.0  # a running mean, for an algorithm that wants one
    # These two describe the copy's stay at one peer, and do not travel.
    visited: bool = False
    restarts: int = 0

    @classmethod
    def start(cls, peers: int) -> Journey:
        return cls(Stamp(), (0,) * peers, (0,) * peers)

    @property
    def turn(self) -> int:
        """All visits, failed ones too: with the seed, the source of all randomness."""
        return sum(self.visits) + sum(self.skips)

    def among(self, peers: int) -> Journey:
        """With counts for the members that have joined since it began."""
        if len(self.visits) >= peers:
            return self
        zeros = (0,) * (peers - len(self.visits))
        return self._replace(visits=self.visits + zeros, skips=self.skips + zeros)

    def after_visit(
        self, peer: int, steps: int, samples: int = 0, gradient_norm: float = 0.0
    ) -> Journey:
        counted = self.among(peer + 1)
        visits, skips = list(counted.visits), list(counted.skips)
        (visits if steps else skips)[peer] += 1
        return self._replace(
            stamp=self.stamp.moved(steps),
            visits=tuple(visits),
            skips=tuple(skips),
            samples=self.samples + samples,
            gradient_norm=gradient_norm or self.gradient_norm,
            visited=True,
            restarts=0,
        )

    def after_hop(self, sender: int) -> Journey:
        return self._replace(
            stamp=self.stamp.moved(),
            hops=self.hops + 1,
            previous=sender,
            visited=False,
            restarts=0,
        )

    def after_sending(self, size_bytes: int) -> Journey:
        """Spreading the final model is no part of the training's bytes."""
        return self if self.stamp.final else self._replace(bytes_sent=self.bytes_sent + size_bytes)


class Copy(NamedTuple):
    """A model. The protocol never looks inside the bytes."""

    journey: Journey
    weights: Buffer
    grain: bytes = b""  # how coarsely the codec may round each tensor
    schema: bytes = b""  # JSON: the classes, columns and scaling that the model was built for

    def is_same(self, other: Copy) -> bool:
        """Without comparing the weights' bytes, which may be gigabytes."""
        return self.weights is other.weights and self.journey == other.journey


class Claim(NamedTuple):
    """`peer`, in this life of its process, has a copy at least as new as `stamp`."""

    peer: int
    life: int
    stamp: Stamp


class Score(NamedTuple):
    """How a model does on some test samples."""

    samples: int = 0
    means: tuple[tuple[str, float], ...] = ()  # the loss and the metrics, where they are finite

    @classmethod
    def of(cls, samples: int, means: Mapping[str, float]) -> Score:
        finite = [(name[:MAX_METRIC_CHARS], x) for name, x in means.items() if math.isfinite(x)]
        return cls(samples, tuple(finite))


class Report(NamedTuple):
    """What a peer says of itself. Of two reports by one peer, the greater (version, life) wins."""

    peer: int
    version: int
    life: int  # drawn at each start
    hears: frozenset[int]
    stamp: Stamp
    roll_call: int  # the latest that it has answered
    barren: bool  # its last visit made no update
    trouble: str
    # (peer, version of its report then) for those that it has stopped hearing.
    missing: frozenset[tuple[int, int]] = frozenset()
    score: Score | None = None  # of the final model with this stamp, on its own test samples


class Heartbeat(NamedTuple):
    lead: Claim  # the newest copy that the sender knows within its reach
    digest: int  # of all the reports that the sender holds
    reports: tuple[Report, ...]
    hears_you: bool
    needs_link: bool  # the sender is no neighbour, and asks for a bridge
    wants_final: bool
    slow: bool  # the next one comes in a minute


class Verdict(Enum):
    """How a hand-off ended."""

    STORED = "stored"
    OUTDATED = "outdated"  # the receiver knows a newer copy
    REFUSED = "refused"  # the receiver certainly does not have it
    UNKNOWN = "unknown"  # it may have arrived


class Receipt(NamedTuple):
    verdict: Verdict
    lead: Claim | None = None
    reason: str = ""
