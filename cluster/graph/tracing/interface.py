"""The tracer as the rules of ops see it. They call back into it, and it imports them."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from cluster.eager.call import Call
from cluster.eager.resources import ResourceManager
from cluster.graph.running.functions import Callee
from cluster.graph.running.plan import Plan
from cluster.graph.tracing.values import ResourceContents


class TraceContext(Protocol):
    """One trace in progress. `Tracer` implements it, and documents its members."""

    functions: dict[Callee, Plan]
    variables: ResourceManager
    iterations: int
    is_certain: bool
    state: ResourceContents
    packed: dict[int, tuple[Any, list[Any]]]
    selectors: list[Any]

    def perhaps(self, state: ResourceContents) -> AbstractContextManager[None]: ...

    def check(self, condition: Any, message: str) -> None: ...

    def run(self, plan: Plan, arguments: list[Any]) -> list[Any]: ...

    def kernel(self, call: Call, inputs: list[Any]) -> list[Any]: ...
