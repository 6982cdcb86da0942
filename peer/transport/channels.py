"""Dialling a peer, and listening as one, over mutual TLS."""

import grpc

from peer.charter import Member
from peer.errors import UserError
from peer.folder import Keys
from peer.live_folder import LiveFolder
from peer.protocol.values import STALL_TIMEOUTS
from peer.transport import options
from peer.transport.identity import certified_name


def dial(keys: Keys, member: Member) -> grpc.aio.Channel:
    """Whoever answers at the member's address has to prove that it is that member."""
    credentials = grpc.ssl_channel_credentials(keys.authority, keys.own, keys.own)
    settings = options.channel_options(certified_name(member.name, member.key_id))
    # With the scheme spelt out, a host called "unix" or "dns" is still a host.
    return grpc.aio.secure_channel(f"dns:///{member.address}", credentials, settings)


def listen(folder: LiveFolder) -> grpc.aio.Server:
    """It has no services yet, and is not started."""
    config, shown = folder.now.config, folder.keys

    def certificate() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(shown.own,) * 2], shown.authority)

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal shown
        before, shown = shown, folder.keys
        return None if shown is before else certificate()

    server = grpc.aio.server(
        options=options.server_options(STALL_TIMEOUTS * config.settings.failure_timeout_s),
        maximum_concurrent_rpcs=options.max_calls(len(config.members)),
    )
    credentials = grpc.dynamic_ssl_server_credentials(
        certificate(),
        renewed,  # type: ignore[arg-type]  # None means no change
        require_client_authentication=True,
    )
    try:
        server.add_secure_port(config.listen, credentials)
    except RuntimeError:
        raise UserError(f"Cannot listen on {config.listen}: the port is taken.") from None
    return server
