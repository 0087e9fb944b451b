"""Who saves which block, and under which prefix. Needs no devices."""

from collections.abc import Iterable
from typing import NamedTuple

from cluster.core import boxes
from cluster.core.boxes import Box
from cluster.core.dtypes import DType, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.layout import Layout


class TensorSpec(NamedTuple):
    name: str
    shape: Shape
    dtype: DType
    layout: Layout


def saving_spec(
    specs: Iterable[TensorSpec], devices: Iterable[int] | None = None
) -> dict[int, list[tuple[TensorSpec, Box]]]:
    """The blocks that each device saves, by rising device; only for `devices`, if given.

    The lowest device that holds a block saves it. Empty blocks are left out, but device 0 records
    a tensor that has no elements.
    """
    positions = None if devices is None else frozenset(devices)
    saves: dict[int, list[tuple[TensorSpec, Box]]] = {}
    shares: dict[tuple[Shape, Layout], list[tuple[int, Box]]] = {}
    names: set[str] = set()
    for spec in specs:
        if spec.name in names:
            raise InvalidArgumentError(f"two tensors are named {spec.name!r}: rename one")
        names.add(spec.name)
        alike = (spec.shape, spec.layout)
        if (share := shares.get(alike)) is None:
            share = shares[alike] = _share_out(*alike, positions)
        for device, box in share:
            saves.setdefault(device, []).append((spec, box))
    return dict(sorted(saves.items()))


def _share_out(
    shape: Shape, layout: Layout, devices: frozenset[int] | None
) -> list[tuple[int, Box]]:
    if 0 in layout.local_shape(shape):
        return [(0, boxes.whole(shape))] if devices is None or 0 in devices else []
    blocks = layout.blocks() if devices is None else layout.blocks_on(devices)
    saved = ((layout.holder(block), layout.box(shape, block)) for block in blocks)
    return [
        (device, box)
        for device, box in saved
        if boxes.size_of(box) and (devices is None or device in devices)
    ]
