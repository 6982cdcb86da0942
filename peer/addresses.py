"""Network addresses as people write them."""

import ipaddress
import re

from peer.errors import UserError

MAX_PORT = 65535
LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+)):([0-9]{1,5})", re.IGNORECASE)


def host_and_port(address: str) -> tuple[str, int]:
    """An IPv6 host comes without its brackets."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[3]) <= MAX_PORT:
        brackets = " An IPv6 address goes in brackets." * (address.count(":") > 1 and not match)
        raise UserError(
            f"{address!r:.80} is not of the form host:port, with a port from 1 to {MAX_PORT}."
            + brackets
        )
    try:
        return match[2] or str(ipaddress.IPv6Address(match[1])), int(match[3])
    except ValueError as error:
        raise UserError(f"{address!r:.80} has no IPv6 address: {error}.") from None


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def checked(address: str, default_host: str | None = None) -> str:
    """With a default host, a port alone will do."""
    address = address.strip().lower()
    if default_host and address.removeprefix(":").isdecimal():
        return checked(joined(default_host, int(address.removeprefix(":"))))
    return joined(*host_and_port(address))


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.[0-9]+){3}", host))
