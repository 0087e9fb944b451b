"""Builds a mesh tensor from parts that the hosts made separately, such as batches they loaded."""

from collections.abc import Sequence
from typing import Any

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.core import boxes, dtypes
from cluster.core.boxes import Box
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.layout import Layout
from cluster.layout.hosts import Hosts
from cluster.spmd.device import MeshDevice


def from_local_parts(device: MeshDevice, value: Any, sharding: Sequence[str | None]) -> Tensor:
    """Collective. Only shapes and checksums travel."""
    part = value.numpy() if isinstance(value, Tensor) else dtypes.as_array(value)
    layout = Layout.for_shape(device.mesh, sharding, part.shape)
    spans = [_span(layout, device.hosts, host) for host in range(device.hosts.count)]
    shared = spans.count(spans[device.host]) > 1
    told = (part.shape, fingerprint(part) if shared else None)
    peers = [host for host in range(device.hosts.count) if host != device.host]
    signature = f"distribute_local({dtypes.name_of(part.dtype)}, {layout.sharding})"
    heard = device.collectives.router.swap(signature, dict.fromkeys(peers, told), peers)
    heard[device.host] = told

    first: dict[Box, int] = {}
    for host, span in enumerate(spans):
        twin = first.setdefault(span, host)
        if heard[host] != heard[twin]:
            raise InvalidArgumentError(
                f"hosts {twin} and {host} hold the same blocks under the sharding "
                f"{layout.sharding}, but passed different parts: give them the same one"
            )
    shape = tuple(
        sum({span[dim]: heard[host][0][dim] for span, host in first.items()}.values())
        for dim in range(part.ndim)
    )
    for span, host in first.items():
        if (wanted := boxes.shape_of(_elements(layout, shape, span))) != heard[host][0]:
            raise InvalidArgumentError(
                f"the hosts' parts add up to the shape {shape}, of which host {host} holds "
                f"{wanted}, but it passed {heard[host][0]}: a dimension of n over k devices is cut "
                "in steps of ceil(n / k), so only the last blocks may be short"
            )
    mine = _elements(layout, shape, spans[device.host])

    def cut(at: tuple[slice, ...]) -> Array:
        return part[boxes.index(boxes.of_slices(at), mine)]

    return device.build(cut, shape, part.dtype, layout)


def _span(layout: Layout, hosts: Hosts, host: int) -> Box:
    """The range of block numbers that `host` holds in each dimension."""
    blocks = layout.blocks_on(hosts.devices(host))
    span = tuple((min(parts), max(parts) + 1) for parts in zip(*blocks, strict=True))
    aligned = all(start % (stop - start) == 0 for start, stop in span)
    if boxes.size_of(span) != len(blocks) or not aligned:
        raise InvalidArgumentError(
            f"under {layout}, the hosts' blocks do not form separate rectangles: "
            "pass the whole array to worker.distribute instead"
        )
    return span


def _elements(layout: Layout, shape: Shape, span: Box) -> Box:
    low = layout.box(shape, tuple(start for start, _ in span))
    high = layout.box(shape, tuple(stop - 1 for _, stop in span))
    return tuple((start, stop) for (start, _), (_, stop) in zip(low, high, strict=True))
