"""Sweepwright beside its peers: `make bench`."""
