"""Orbax's checkpoints, which podslice reads and never writes."""
