"""`podslice graph run --backend jax`."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cluster.graph.model import Graph
from cluster.graph.tracing import traced


def run(
    g: Graph, fetches: Sequence[str], feeds: Mapping[str, Any], init: Sequence[str]
) -> list[Any]:
    """With 64-bit types on, a new PRNG key, and a failed Assert or a bad index as an error."""
    function = traced(g, fetches, list(feeds), init)  # which says so if JAX is missing
    import jax

    with jax.enable_x64():
        results = function(*feeds.values(), key=jax.random.key(secrets.randbits(63)))
    return [None if each is None else np.asarray(each) for each in results]
