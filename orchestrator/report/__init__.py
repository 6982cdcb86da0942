"""`rwpeer report`: curves and tables for runs and sweeps."""
