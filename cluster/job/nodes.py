"""Which of Ray's nodes are there. Ray itself takes 12 s to find one dead."""

import logging
import socket
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.core import ray_internals

log = logging.getLogger("podslice")
RayNode: TypeAlias = Mapping[str, Any]  # as `ray.nodes` describes it
_CONNECT_SECONDS = 2.5  # long enough for TCP to send a lost first packet again
_MOST_AT_ONCE = 256


def own_node() -> str:
    node: str = ray.get_runtime_context().get_node_id()
    return node


def by_id() -> dict[str, RayNode]:
    return {node["NodeID"]: node for node in ray.nodes()}


def on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def logs_folder(node: RayNode | None = None) -> Path:
    """Ray's, on that node or on the driver's. It goes with the Ray."""
    return ray_internals.logs_folder(node or by_id()[own_node()])


def draining() -> set[str]:
    """Those that have been told that they will go. If Ray cannot say, a warning and none."""
    try:
        return ray_internals.draining_nodes()
    except Exception as error:
        if ray.is_initialized():
            _warn_of_blindness(type(error).__name__, str(error).partition("\n")[0])
        return set()


@cache
def _warn_of_blindness(kind: str, text: str) -> None:
    log.warning(
        "Ray did not say which nodes are being drained (%s: %s). Until it does, a preemption "
        "comes without notice",
        kind,
        text,
    )


def lost(nodes: Collection[str]) -> set[str]:
    """Those that Ray knows dead, or whose raylet takes no connection."""
    if not (others := list(set(nodes) - {own_node()})):
        return set()
    known = by_id()
    with ThreadPoolExecutor(min(len(others), _MOST_AT_ONCE)) as pool:
        answers = pool.map(_answers, map(known.get, others))
        return {node for node, answer in zip(others, answers, strict=True) if not answer}


def _answers(node: RayNode | None) -> bool:
    if node is None or not node["Alive"]:
        return False
    address = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
