"""One visit: batches, the update, precision and device. Knows no network."""
