"""The table of every member's latest report, and of the newest copy that each is known to hold."""

from peer.protocol.graph import Graph
from peer.protocol.values import Claim, Report, Stamp
from peer.protocol.view import View


class Membership:
    def __init__(self, graph: Graph, me: int, life: int, stamp: Stamp) -> None:
        self.graph = graph
        self.me = me
        self.reports: dict[int, Report] = {}
        self.stamps: dict[int, Stamp] = {}
        self.roll_call = 0  # the latest that anyone has begun
        self._missing: dict[int, int] = {}
        self._digest = 0
        self._view: View | None = None
        self._lead: Claim | None = None
        self._put(Report(me, 1, life, frozenset(), stamp, 0, False, ""))

    @property
    def own(self) -> Report:
        return self.reports[self.me]

    @property
    def digest(self) -> int:
        """Equal at two peers when their tables are: lives are random, so this sum is a hash."""
        return self._digest % 2**32

    @property
    def view(self) -> View:
        if self._view is None:
            self._view = View(self.graph, self.me, self.reports)
        return self._view

    @property
    def lead(self) -> Claim:
        """The newest copy within reach. Its peer answers for the walk."""
        if self._lead is None:
            peer = max(self.view.reach, key=self._rank)
            self._lead = Claim(peer, self.reports[peer].life, self.stamps[peer])
        return self._lead

    @property
    def begun(self) -> bool:
        """Whether the walk has started. It does with a roll call, which every peer sees."""
        return self.roll_call > 0 or self.lead.stamp.moves > 0

    @property
    def all_barren(self) -> bool:
        return all(self.reports[peer].barren for peer in self.view.reach)

    def amend(self, graph: Graph) -> None:
        self.graph = graph
        self._view = self._lead = None

    def publish(self, report: Report) -> None:
        """Replaces this peer's own report."""
        missing = frozenset(m for m in self._missing.items() if self.reports[m[0]].version <= m[1])
        stamp = self.stamps[self.me]
        self._put(report._replace(version=report.version + 1, stamp=stamp, missing=missing))

    def miss(self, peer: int) -> None:
        """Notes for the next report that this peer has fallen silent."""
        if peer in self.reports:
            self._missing[peer] = self.reports[peer].version

    def merge_report(self, report: Report) -> bool:
        """Returns whether the table's entry for that peer has changed."""
        known = self.reports.get(report.peer)
        if known is not None and (report.version, report.life) <= (known.version, known.life):
            return False
        if report.peer == self.me:
            # A report from before a restart is still about: outbid it.
            self.publish(self.own._replace(version=report.version))
        else:
            self._put(report)
        return True

    def merge_claim(self, claim: Claim) -> None:
        """A claim from another life is void: that peer may have lost its disk since."""
        report = self.reports.get(claim.peer)
        if report is None or report.life != claim.life or claim.stamp <= self.stamps[claim.peer]:
            return
        self.stamps[claim.peer] = claim.stamp
        lead = self._lead
        if (
            lead
            and claim.peer in self.view.reach
            and self._rank(claim.peer) >= self._rank(lead.peer)
        ):
            self._lead = claim

    def _rank(self, peer: int) -> tuple[Stamp, int]:
        return self.stamps[peer], -peer

    def _put(self, report: Report) -> None:
        known = self.reports.get(report.peer)
        self.reports[report.peer] = report
        self.roll_call = max(self.roll_call, report.roll_call)
        self._digest += report.life * report.version - (known.life * known.version if known else 0)
        same = known is not None and (known.hears, known.missing) == (report.hears, report.missing)
        if not same or (self._view is not None and report.peer in self._view.missing):
            self._view = self._lead = None
        if known is None or known.life != report.life:
            self.stamps[report.peer] = report.stamp
            self._lead = None
        else:
            self.merge_claim(Claim(report.peer, report.life, report.stamp))
