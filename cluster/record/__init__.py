"""A run's typed events, its metrics and goodput, and the folder that records them."""
