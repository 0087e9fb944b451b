"""The graph as it was written: neither upgraded nor optimized."""

from pathlib import Path
from typing import Any

from bench.suites.sessions import Runner
from cluster import graph
from cluster.eager import Context


class OnNumPy(Runner):
    def open(self, file: Path) -> Any:
        return graph.Session(graph.load(file))


class OnOneThread(Runner):
    def open(self, file: Path) -> Any:
        return graph.Session(graph.load(file), Context(intra_op_threads=1))
