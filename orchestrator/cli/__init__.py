"""The rwpeer command: parses, calls, prints."""
