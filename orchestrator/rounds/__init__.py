"""The methods that need a server, or all peers at once. They run in `simulate` alone."""
