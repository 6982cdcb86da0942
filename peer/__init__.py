"""All that one host needs."""
