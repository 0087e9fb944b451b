"""Errors, dtypes, device names, topologies and wire formats."""
