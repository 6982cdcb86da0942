"""Written by proto/generate."""
