"""The hosts file: one `name host:port` a line."""

import re
from pathlib import Path

from orchestrator.tables import checked_name, rows
from peer.errors import UserError
from peer.settings import MAX_PEERS

MAX_PORT = 65535
_COLUMNS = [{"name", "peer"}, {"address", "host", "hostname", "ip", "host:port"}, {"port"}]
_ADDRESS = re.compile(r"(\[[0-9a-f:.]+\]|[a-z0-9._-]+):([0-9]{1,5})")


def read_hosts(path: Path) -> dict[str, str]:
    """Each peer's address, by name, in the file's order."""
    hosts: dict[str, str] = {}
    taken: set[str] = set()
    for place, fields in rows(path, _COLUMNS):
        address = ":".join(fields[1:]).lower()  # the port may have a column of its own
        match = _ADDRESS.fullmatch(address)
        if not match or not 0 < int(match[2]) <= MAX_PORT:
            raise UserError(
                f"{place}: expected `name host:port` with a port from 1 to {MAX_PORT}, "
                f"found {' '.join(fields)!r:.80}."
            )
        name = checked_name(fields[0], place)
        for key in (name.lower(), address):
            if key in taken:
                raise UserError(f"{place}: '{key}' is listed twice.")
            taken.add(key)
        hosts[name] = address
        if len(hosts) > MAX_PEERS:
            raise UserError(f"{path} lists more than the limit of {MAX_PEERS} hosts.")
    if not hosts:
        raise UserError(f"{path} lists no host. Write one `name host:port` a line.")
    return hosts
