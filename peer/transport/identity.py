"""A peer's name as it stands in its certificate."""

OPERATORS_NAME = "operator.rwpeer"


def certified_name(peer_name: str, key_id: str = "") -> str:
    """With a suffix, a name such as 10.0.0.7 is still matched as a name, not as an address."""
    return f"{peer_name}.peer{key_id}.rwpeer"
