"""The names and paths on which the Compose file, the set-up service and the image agree."""

import re
from collections.abc import Sequence
from pathlib import Path

from peer.errors import UserError
from peer.folder import OPERATOR

USER_ID = 1000  # of the image's user, and of its group
PEER_PORT, DASHBOARD_PORT = 7600, 8600
SET_UP_SERVICE, CACHE_VOLUME = "setup", "cache"
SETTINGS_VARIABLE, FLAGS_VARIABLE = "RWPEER_SETTINGS", "RWPEER_FLAGS"

PEER_DIR, OPERATOR_DIR = Path("/peer"), Path("/operator")
VOLUMES_DIR = Path("/volumes")  # where the set-up service has every member's volume
CACHE_DIR, INPUT_DIR, RESULTS_DIR = Path("/cache"), Path("/input"), Path("/results")

_TAKEN = (OPERATOR, SET_UP_SERVICE, CACHE_VOLUME, "localhost")
_MAX_HOST_NAME_CHARS = 63


def service_names(peers: Sequence[str]) -> dict[str, str]:
    """Each peer's service, by the peer's name. It also names its host and its volume."""
    peer_of: dict[str, str] = {}
    for peer in peers:
        service = peer.lower().replace(".", "-")
        # A number may pass for an address, and Compose takes one letter for a Windows drive.
        if service in _TAKEN or not re.match("[a-z].", service):
            service = f"peer-{service}"[:_MAX_HOST_NAME_CHARS]
        if peer_of.setdefault(service, peer) != peer:
            raise UserError(
                f"The peers '{peer_of[service]}' and '{peer}' would both be the service "
                f"'{service}'. Rename one."
            )
    return {peer: service for service, peer in peer_of.items()}
