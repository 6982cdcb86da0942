"""A run of the virtual network, as lines to read."""

from orchestrator.virtual.network import VirtualNetwork, Watcher
from peer.protocol import events as ev
from peer.protocol.values import Copy


class Transcript(Watcher):
    """Tells everything but heartbeats and timers."""

    def __init__(self, network: VirtualNetwork) -> None:
        self._network = network
        self._reach: dict[int, frozenset[int]] = {}
        self.entries: list[tuple[float, str]] = []

    def __str__(self) -> str:
        return "\n".join(f"{time_s:9.3f}  {text}" for time_s, text in self.entries)

    def note(self, text: str) -> None:
        self.entries.append((self._network.now_s, text))

    def happened(self, peer: int, what: str) -> None:
        self.note(f"{self._network.graph.names[peer]} {what}")

    def stepped(self, peer: int, event: ev.Event, effects: list[ev.Effect]) -> None:
        node = self._network.hosts[peer].node
        assert node is not None
        reach = node.membership.view.reach
        if self._reach.get(peer, {peer}) != reach:
            self._reach[peer] = reach
            self.happened(peer, f"reaches {sorted(reach)}")
        for item in (event, *effects):
            if text := self._describe(item):
                self.happened(peer, text)

    def _describe(self, item: ev.Event | ev.Effect) -> str | None:
        names = self._network.graph.names
        match item:
            case ev.Offered():
                return f"is offered {_copy(item.copy)}"
            case ev.Store():
                return f"stores {_copy(item.copy)}"
            case ev.StoreFailed(reason):
                return f"cannot store: {reason}"
            case ev.Reply():
                return f"answers {item.receipt.verdict.value}"
            case ev.Visit():
                return f"trains on {_copy(item.copy)}"
            case ev.VisitFailed():
                return f"fails in its visit: {item.reason}"
            case ev.CancelVisit():
                return "gives up its visit"
            case ev.Send():
                return f"sends {names[item.receiver]} {_copy(item.copy)}"
            case ev.Sent():
                return f"learns from {names[item.receiver]}: {item.receipt.verdict.value}"
            case ev.Disconnect(peer):
                return f"drops its connections to {names[peer]}"
            case ev.Leave():
                return "is asked to leave"
        return None


def _copy(copy: Copy) -> str:
    stamp = copy.journey.stamp
    kind = "the final model" if stamp.final else "the model"
    return f"{kind} at {stamp.updates} updates (move {stamp.moves}, branch {stamp.branch:08x})"
