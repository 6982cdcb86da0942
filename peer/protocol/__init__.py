"""Who holds the walk: a pure state machine, without I/O, clock or torch."""
