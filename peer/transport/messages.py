"""The protocol's values as protobuf messages, and back with every field checked."""

import math

from peer.protocol.values import (
    MAX_METRICS,
    MAX_TROUBLE_CHARS,
    Claim,
    Heartbeat,
    Journey,
    Receipt,
    Report,
    Score,
    Stamp,
    Verdict,
)
from peer.settings import MAX_PEERS
from peer.transport.generated import rwpeer_pb2 as pb

# Far below where a counter could overflow its field.
_MAX_COUNT = 2**62
_VERDICTS = {
    Verdict.STORED: pb.Receipt.STORED,
    Verdict.OUTDATED: pb.Receipt.OUTDATED,
    Verdict.REFUSED: pb.Receipt.REFUSED,
}


class MalformedError(Exception):
    pass


def _stamp(stamp: Stamp) -> pb.Stamp:
    return pb.Stamp(**stamp._asdict())


def _claim(claim: Claim) -> pb.Claim:
    return pb.Claim(peer=claim.peer, life=claim.life, stamp=_stamp(claim.stamp))


def encode_journey(journey: Journey) -> pb.Journey:
    fields = {name: getattr(journey, name) for name in pb.Journey.DESCRIPTOR.fields_by_name}
    fields.update(stamp=_stamp(journey.stamp))
    return pb.Journey(**fields)


def _report(report: Report) -> pb.Report:
    fields = report._asdict()
    fields.update(stamp=_stamp(report.stamp), missing=dict(report.missing))
    if report.score:
        means = dict(report.score.means[:MAX_METRICS])
        fields.update(
            score=pb.Score(samples=report.score.samples, names=means, means=means.values())
        )
    return pb.Report(**fields)


def encode_heartbeat(heartbeat: Heartbeat) -> pb.Heartbeat:
    fields = heartbeat._asdict()
    fields.update(lead=_claim(heartbeat.lead), reports=map(_report, heartbeat.reports))
    return pb.Heartbeat(**fields)


def encode_receipt(receipt: Receipt) -> pb.Receipt:
    lead = _claim(receipt.lead) if receipt.lead else None
    return pb.Receipt(verdict=_VERDICTS[receipt.verdict], lead=lead, reason=receipt.reason)


def printable(text: str) -> str:
    """Text from elsewhere, fit for a log or a terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_TROUBLE_CHARS])


class Decoder:
    def __init__(self, peers: int, updates: int) -> None:
        self._peers, self._updates = peers, updates

    def amend(self, peers: int) -> None:
        self._peers = peers

    def journey(self, message: pb.Journey) -> Journey:
        visits, skips = tuple(message.visits), tuple(message.skips)
        # The sender may know of more members, or of fewer.
        _expect(len(visits) == len(skips) <= MAX_PEERS, "a visit count for each member")
        _expect(message.previous < MAX_PEERS, "a member's number")
        _expect(0 <= message.gradient_norm < math.inf, "a finite norm")
        counts = (
            message.hops,
            message.bytes_sent,
            message.reroutes,
            message.takeovers,
            message.previous,
            message.samples,
        )
        _expect(max(*counts, *visits, *skips) < _MAX_COUNT, "counters in range")
        return Journey(self._stamp(message.stamp), visits, skips, *counts, message.gradient_norm)

    def heartbeat(self, message: pb.Heartbeat) -> Heartbeat:
        _expect(len(message.reports) <= self._peers, "at most one report for each member")
        return Heartbeat(
            lead=self._claim(message.lead),
            digest=message.digest,
            reports=tuple(map(self._report, message.reports)),
            hears_you=message.hears_you,
            needs_link=message.needs_link,
            wants_final=message.wants_final,
            slow=message.slow,
        )

    def tree(self, message: pb.Tree) -> dict[int, int]:
        parents = dict(message.parents)
        _expect(max([0, *parents, *parents.values()]) < self._peers, "members' numbers")
        return parents

    def receipt(self, message: pb.Receipt) -> Receipt:
        verdict = next((v for v, code in _VERDICTS.items() if code == message.verdict), None)
        is_known = message.HasField("lead") and message.lead.peer < self._peers
        lead = self._claim(message.lead) if is_known else None
        return Receipt(verdict or Verdict.UNKNOWN, lead, printable(message.reason))

    def _report(self, message: pb.Report) -> Report:
        _expect(
            max([message.peer, *message.hears, *message.missing]) < self._peers, "members' numbers"
        )
        _expect(max(message.version, message.roll_call) < _MAX_COUNT, "counters in range")
        return Report(
            peer=message.peer,
            version=message.version,
            life=message.life,
            hears=frozenset(message.hears) - {message.peer},
            stamp=self._stamp(message.stamp),
            roll_call=message.roll_call,
            barren=message.barren,
            trouble=printable(message.trouble),
            missing=frozenset(message.missing.items()),
            score=_score(message.score) if message.HasField("score") else None,
        )

    def _claim(self, message: pb.Claim) -> Claim:
        _expect(message.peer < self._peers, "a member's number")
        return Claim(message.peer, message.life, self._stamp(message.stamp))

    def _stamp(self, message: pb.Stamp) -> Stamp:
        stamp = Stamp(*(getattr(message, name) for name in Stamp._fields))
        _expect(stamp.fork_updates <= stamp.updates <= self._updates, "updates within the run")
        _expect(stamp.moves < _MAX_COUNT, "counters in range")
        return stamp


def _score(message: pb.Score) -> Score:
    _expect(len(message.names) == len(message.means) <= MAX_METRICS, "a mean for each metric")
    means = zip(map(printable, message.names), message.means, strict=True)
    return Score.of(message.samples, dict(means))


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise MalformedError(f"expected {what}")
