"""rwpeer beside the alternatives, in one run: the table of docs/benchmarks.md."""
