"""Every gRPC option, and the limits on what arrives. docs/protocol.md lists them."""

# A chunk is what the link carried in that time before, within these bounds.
CHUNK_S, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = 0.02, 64 * 2**10, 512 * 2**10
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_HEADER_BYTES = 64 * 2**10
MAX_TRANSFERS = 4
MIN_HEARTBEAT_GAP_S = 0.001
FOLLOW_WAIT_S = 25
# For handshakes and charters, so that a run with too short a timeout can still be replaced.
LEAST_PATIENCE_S = 10.0
_MAX_CALLS_PER_CONNECTION = 8
_WINDOW_BYTES = 4 * 2**20

Options = list[tuple[str, int | str]]

_BOTH_ENDS: Options = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Probing the bandwidth would add pings to every heartbeat. A fixed window does without.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
]


def max_calls(peers: int) -> int:
    """From every member a heartbeat call, one to replace it and a charter; and room for more."""
    return 3 * peers + 256


def server_options(stall_s: float) -> Options:
    stall_s = max(stall_s, LEAST_PATIENCE_S)
    return [
        *_BOTH_ENDS,
        ("grpc.so_reuseport", 0),  # or two daemons would silently share a port
        ("grpc.max_concurrent_streams", _MAX_CALLS_PER_CONNECTION),
        ("grpc.server_handshake_timeout_ms", int(1000 * stall_s)),
        ("grpc.max_connection_idle_ms", int(2000 * stall_s)),
    ]


def channel_options(certified_name: str) -> Options:
    return [
        *_BOTH_ENDS,
        ("grpc.ssl_target_name_override", certified_name),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),
        # A connection of its own: heartbeats never queue behind a model, and a new channel
        # dials at once rather than inherit another's back-off.
        ("grpc.use_local_subchannel_pool", 1),
    ]
