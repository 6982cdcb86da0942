"""What two peers have to agree on before they work together."""

import hashlib
import json
from typing import Any

import grpc

from peer.charter import Member
from peer.folder import PeerFolder
from peer.protocol.values import PROTOCOL_VERSION
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.messages import printable
from peer.wire.layout import Layout

# The terms go back in a call's status, which has to stay small.
_MAX_VALUE_CHARS = 120


class Terms:
    def __init__(self, folder: PeerFolder, layout: Layout | None) -> None:
        """No layout where it follows from a schema, which each hand-off checks."""
        self._layout = layout
        self.amend(folder)

    def amend(self, folder: PeerFolder) -> None:
        config = folder.config
        terms = {"protocol version": PROTOCOL_VERSION, "run": config.run}
        terms |= {"tensors": str(self._layout), **config.settings.shared()}
        graph = _sha256([member.model_dump(exclude={"address"}) for member in config.members])[:8]
        self._values = {key: _shortened(value) for key, value in terms.items()}
        self.hello = pb.Hello(
            terms_sha256=_sha256(self._values),
            run=config.run,
            walk=0,
            edition=config.edition,
            graph_digest=int.from_bytes(graph),
        )
        self._values["graph"] = graph.hex()
        self.json = json.dumps(self._values)

    def admit(self, hello: pb.Hello) -> bool:
        """The walk goes on while a change of the graph spreads."""
        if hello.edition == self.hello.edition:
            return hello == self.hello
        return hello.terms_sha256 == self.hello.terms_sha256 and hello.walk == self.hello.walk

    def refusal(self, callee: Member, error: grpc.aio.AioRpcError) -> str:
        """What the operator has to mend, if the call failed for such a reason."""
        name, details = callee.name, error.details() or ""
        if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
            return printable(f"{name} differs in {self.differences(details)}")
        if error.code() is grpc.StatusCode.PERMISSION_DENIED:
            return printable(f"{name} refuses it: {details}")
        if "certificate" in details.lower() or "verification" in details.lower():
            return f"{callee.address} does not show this network's certificate for {name}"
        return ""

    def differences(self, their_json: str) -> str:
        try:
            theirs = dict(json.loads(their_json))
        except ValueError, TypeError, RecursionError:
            return "terms that cannot be read"
        return ", ".join(
            f"{key} ({theirs.get(key)} there, {self._values.get(key)} here)"
            for key in self._values | theirs
            if theirs.get(key) != self._values.get(key)
        )


def _shortened(value: Any) -> Any:
    return value if len(json.dumps(value)) <= _MAX_VALUE_CHARS else _sha256(value)[:6].hex()


def _sha256(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
