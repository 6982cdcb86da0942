"""`rwpeer sweep`: a grid of settings, times seeds, in local processes or on Ray."""
