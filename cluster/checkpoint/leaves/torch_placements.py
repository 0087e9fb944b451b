"""The box of a DTensor that this rank holds, from its mesh and placements."""

import sys
from functools import lru_cache
from typing import Any

from cluster.checkpoint.leaves.handler import Holding
from cluster.core import torch_internals
from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError


def is_dtensor(leaf: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # which is slow to import
    return module is not None and isinstance(leaf, module.DTensor)


def holding_of(leaf: Any) -> Holding:
    """It has no box on a rank that is not in the mesh."""
    mesh = leaf.device_mesh
    place = None if (found := mesh.get_coordinate()) is None else tuple(found)
    return _holding(tuple(leaf.shape), tuple(leaf.placements), tuple(mesh.shape), place)


@lru_cache(maxsize=4096)
def _holding(shape: Shape, placements: tuple[Any, ...], mesh: Shape, place: Any) -> Holding:
    label = f"{list(placements)} over a mesh of {mesh}"
    held = [[range(size)] for size in shape]  # for each dimension, its runs of indices
    for axis, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        stripes = torch_internals.split_factor(placement)
        if stripes is None and not placement.is_shard():
            raise InvalidArgumentError(
                f"it is placed as {placement!r}, so no rank holds its values: redistribute it to "
                "Shard or Replicate first"
            )
        held[placement.dim] = [
            run
            for stripe in range(stripes or 1)
            for run in _chunk(
                _chunk(held[placement.dim], stripes or 1, stripe),
                mesh[axis],
                place[axis] if place else 0,
            )
        ]
    if place is None:
        return Holding(shape, (), (), label)
    spans = [(runs[0].start, runs[-1].stop) if runs else (0, 0) for runs in held]
    if any(b - a != sum(map(len, runs)) for (a, b), runs in zip(spans, held, strict=True)):
        raise InvalidArgumentError(
            f"it is placed as {label}, which gives a rank several separate blocks: "
            "redistribute it to Shard or Replicate first"
        )
    return Holding(shape, (tuple(spans),), (0,), label)


def _chunk(runs: list[range], parts: int, part: int) -> list[range]:
    """One part of these indices, as torch.chunk cuts them: the last may be short or empty."""
    step = -(-sum(map(len, runs)) // parts)
    start, found = part * step, []
    for run in runs:
        found.append(run[max(start, 0) : max(start + step, 0)])
        start -= len(run)
    return [run for run in found if run]
