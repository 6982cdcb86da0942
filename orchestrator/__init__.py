"""All that sees a whole network."""
