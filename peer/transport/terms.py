"""What two peers have to agree on before they work together."""

import hashlib
import json
from typing import Any

import grpc

from peer.folder import Member, PeerFolder
from peer.protocol.values import PROTOCOL_VERSION
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.messages import printable
from peer.wire.layout import Layout

# The terms go back in a call's status, which has to stay small.
_MAX_VALUE_CHARS = 120


class Terms:
    def __init__(self, folder: PeerFolder, layout: Layout | None) -> None:
        """No layout where it follows from a schema, which each hand-off checks."""
        config = folder.config
        graph = [member.model_dump(exclude={"address"}) for member in config.members]
        terms = {"protocol version": PROTOCOL_VERSION, "run": config.run, "graph": graph}
        terms |= {"tensors": str(layout), **config.settings.shared()}
        self._values = {key: _shortened(value) for key, value in terms.items()}
        self.json = json.dumps(self._values, sort_keys=True)
        digest = hashlib.sha256(self.json.encode()).digest()
        self.hello = pb.Hello(terms_sha256=digest, run=config.run, walk=0)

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
        except (ValueError, TypeError, RecursionError):
            return "terms that cannot be read"
        return ", ".join(
            f"{key} ({theirs.get(key)} there, {self._values.get(key)} here)"
            for key in self._values | theirs
            if theirs.get(key) != self._values.get(key)
        )


def _shortened(value: Any) -> Any:
    text = json.dumps(value)
    return (
        value if len(text) <= _MAX_VALUE_CHARS else hashlib.sha256(text.encode()).hexdigest()[:12]
    )
