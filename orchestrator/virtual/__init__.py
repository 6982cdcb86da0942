"""The real protocol and store on a virtual clock, network and disk."""
