"""Watching a live network: its records, the dashboard, and TensorBoard."""
