"""Graphs that were built for TPUs: their clusters, and the replicas that run those."""
