"""Running graphs. A plan (`plan.py`) is data; `executor.py` carries one out on a context."""

from cluster.graph.running.coverage import missing_kernels

__all__ = ["missing_kernels"]
