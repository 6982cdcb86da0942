"""The seeded schedule of outages that `run` and `simulate` stage."""

import heapq
import math
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from peer.errors import UserError, suggest
from peer.settings import Settings

_DEFAULT_DOWN_S = 60.0
_MIN_DOWN_S = 0.1
_LISTED = re.compile(r"(.+)@([0-9]+(?:\.[0-9]+)?)s?(?:-([0-9]+(?:\.[0-9]+)?)s?)?")


class Change(NamedTuple):
    at_s: float  # since the walk began
    peer: int
    up: bool


class Outages:
    def __init__(self, settings: Settings, names: tuple[str, ...]) -> None:
        self._seed, self._names = settings.seed, names
        self._listed = sorted(c for text in settings.outages for c in _parse(text, names))
        self.for_good = {change.peer for change in self._listed if change.at_s == math.inf}
        share, self._mean_down_s = _churn(settings)
        self._offline = round(share * len(names))
        if share and not self._offline:
            raise UserError(f"An offline share of {share:g} is none of the {len(names)} peers.")
        left = len(names) - self._offline - len(self.for_good)
        if left <= settings.quorum * len(names):
            raise UserError(
                f"These outages leave {max(left, 0)} of {len(names)} peers, so the walk would "
                f"pause for good: it needs more than the quorum of {settings.quorum:g}."
            )

    def __bool__(self) -> bool:
        return bool(self._listed or self._offline)

    @property
    def longest_wait_s(self) -> float:
        """A run that has stood still for this long is not waiting for a peer to return."""
        last_s = max((c.at_s for c in self._listed if c.at_s < math.inf), default=0)
        return last_s + 100 * self._mean_down_s * bool(self._offline)

    def cannot_mend(self, status: Mapping[str, Any], dead: Iterable[str] = ()) -> bool:
        """Whether the visit has failed on every peer that is up or will return."""
        lost = {*dead, *status["troubles"], *(self._names[peer] for peer in self.for_good)}
        return bool(status["state"] == "failed" and lost.issuperset(status["down"]))

    def changes(self) -> Iterator[Change]:
        """In order of time, maybe without end. A peer is up when no outage covers it."""
        covering = Counter[int]()
        for change in heapq.merge(self._listed, self._churning(), key=lambda c: c.at_s):
            covering[change.peer] += -1 if change.up else 1
            if change.at_s < math.inf and covering[change.peer] == (not change.up):
                yield change

    def _churning(self) -> Iterator[Change]:
        """Whenever one peer returns, another goes."""
        chance = random.Random(f"outages/{self._seed}")
        online = list(range(len(self._names)))
        returns: list[tuple[float, int]] = []

        def take_one_down(at_s: float) -> Change:
            peer = online.pop(chance.randrange(len(online)))
            heapq.heappush(returns, (at_s + chance.expovariate(1 / self._mean_down_s), peer))
            return Change(at_s, peer, up=False)

        for _ in range(self._offline):
            yield take_one_down(0.0)
        while returns:
            at_s, peer = heapq.heappop(returns)
            yield Change(at_s, peer, up=True)
            yield take_one_down(at_s)
            online.append(peer)


def _churn(settings: Settings) -> tuple[float, float]:
    """The share offline and the mean outage, from any two of the three settings."""
    share, down_s, up_s = settings.offline_share, settings.mean_down_s, settings.mean_up_s
    if share is not None and down_s and up_s:
        raise UserError("Give two of offline_share, mean_down_s and mean_up_s: they fix the third.")
    if share is None and down_s and not up_s:
        raise UserError("mean_down_s needs offline_share or mean_up_s beside it.")
    down_s = down_s or (up_s * share / (1 - share) if share and up_s else _DEFAULT_DOWN_S)
    if down_s < _MIN_DOWN_S:
        raise UserError(f"Outages of {down_s:g} s are below the limit of {_MIN_DOWN_S:g} s.")
    if share is None:
        share = down_s / (down_s + up_s) if up_s else 0.0
    return share, down_s


def _parse(text: str, names: tuple[str, ...]) -> tuple[Change, Change]:
    match = _LISTED.fullmatch(text.strip())
    start_s, end_s = (float(match[2]), float(match[3] or "inf")) if match else (0, 0)
    if not match or start_s >= end_s:
        raise UserError(f"The outage '{text}' is not NAME@START-END or NAME@START, in seconds.")
    number = {name.lower(): peer for peer, name in enumerate(names)}
    if (peer := number.get(match[1].lower())) is None:
        raise UserError(f"The outage '{text}' names no peer of this run.{suggest(match[1], names)}")
    return Change(start_s, peer, up=False), Change(end_s, peer, up=True)
