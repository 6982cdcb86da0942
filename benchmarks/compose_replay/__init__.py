"""Runs a Compose file without a Docker engine, in namespaces. docs/compose.md says how."""
