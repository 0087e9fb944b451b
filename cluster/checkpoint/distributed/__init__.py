"""Saves and restores by a group of processes."""
