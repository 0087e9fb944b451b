"""Atomic replacement of a checkpoint."""
