"""A private Ray of several nodes, in a process that has joined no other."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from cluster.job.connection import connect
from cluster.job.local_ray import LocalRay

T = TypeVar("T")
_STORE_BYTES = 1 << 30


def add_slot(local: LocalRay) -> str:
    return local.add_node(num_cpus=1, resources={"slot": 1}, object_store_memory=_STORE_BYTES)


@contextmanager
def ray_with(nodes: int, slots_on_head: int = 0) -> Iterator[LocalRay]:
    """Each node but the head has room for one host."""
    with LocalRay(resources={"slot": slots_on_head}) as local:
        for _ in range(nodes):
            add_slot(local)
        os.environ.update(local.env)
        with connect():
            yield local


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Standard output is for the report alone."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1)) as process:
        return process.submit(function, *arguments).result()
