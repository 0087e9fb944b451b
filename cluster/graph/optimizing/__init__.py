"""A smaller graph that gives the same results. docs/graphs/optimize.md has the rules."""

from cluster.graph.optimizing.pipeline import optimize

__all__ = ["optimize"]
