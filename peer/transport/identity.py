"""A peer's name as it stands in its certificate."""

# With a suffix, a name such as 10.0.0.7 is still matched as a name, not as an address.
_SUFFIX = ".peer.rwpeer"


def certified_name(peer_name: str) -> str:
    return peer_name + _SUFFIX
