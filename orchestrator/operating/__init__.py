"""The operator's commands for a live network."""
