"""Snapshots: the parts of a bundle, in memory that outlives the hosts that made them."""
