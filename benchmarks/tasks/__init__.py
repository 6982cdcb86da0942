"""Task files for benchmarks/method.py."""
