"""The hosts file: one `name host:port` a line, and after it where to listen, if elsewhere."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.tables import checked_name, rows
from peer.addresses import checked, host_and_port, is_loopback, joined
from peer.errors import UserError
from peer.settings import MAX_PEERS

_COLUMNS = [
    {"name", "peer"},
    {"address", "host", "hostname", "ip", "host:port"},
    {"port"},
    {"listen"},
]


class Hosts(NamedTuple):
    """By name, in the file's order."""

    addresses: dict[str, str]
    listens: dict[str, str]


def listen_for(address: str, given: str | None = None) -> str:
    """A host often does not own the address that others know it by."""
    if given is not None:
        return checked(given, default_host="::")
    host, port = host_and_port(address)
    return address if is_loopback(host) else joined("::", port)


def read_hosts(path: Path) -> Hosts:
    hosts, taken = Hosts({}, {}), set[str]()
    for place, fields in rows(path, _COLUMNS):
        name, *rest = fields
        if len(rest) > 1 and rest[1].isdecimal() and not _has_port(rest[0]):
            rest[:2] = [":".join(rest[:2])]  # the port has a column of its own
        try:
            if not 1 <= len(rest) <= 2:
                raise UserError(f"It has {' '.join(fields)!r:.80}.")
            address = checked(rest[0])
            listen = listen_for(address, *rest[1:])
        except UserError as error:
            raise UserError(f"{place}: expected `name host:port [listen]`. {error}") from None
        for key in (checked_name(name, place).lower(), address):
            if key in taken:
                raise UserError(f"{place}: '{key}' is listed twice.")
            taken.add(key)
        hosts.addresses[name], hosts.listens[name] = address, listen
        if len(hosts.addresses) > MAX_PEERS:
            raise UserError(f"{path} lists more than the limit of {MAX_PEERS} hosts.")
    if not hosts.addresses:
        raise UserError(f"{path} lists no host. Write one `name host:port` a line.")
    return hosts


def _has_port(address: str) -> bool:
    return ":" in address.rpartition("]")[2]
