"""gRPC with mutual TLS: the server, the client and their options."""
