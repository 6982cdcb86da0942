"""All that one host needs."""

import os

# gRPC and OpenMP read these once, as they load.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # the daemon logs what matters, in its words
# On a busy host, a thread that spins the default 300,000 times takes the core from the one that it
# is waiting for. Far fewer than this, and threads fall asleep between a small model's operations.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
