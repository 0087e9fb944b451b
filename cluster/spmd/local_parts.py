"""Builds a mesh tensor from parts that the hosts made separately, such as batches they loaded."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.core import boxes, dtypes
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager import Tensor
from cluster.layout import Layout
from cluster.layout.hosts import Hosts
from cluster.layout.moves import Cuts, Ranges, cuts_of
from cluster.spmd.device import MeshDevice

_Spans: TypeAlias = tuple[tuple[int, ...], ...]  # a host's block numbers in each dimension, rising


def from_local_parts(device: MeshDevice, value: Any, sharding: Sequence[str | None]) -> Tensor:
    """Collective. `value` is this host's blocks side by side. Only shapes and checksums travel."""
    part = value.numpy() if isinstance(value, Tensor) else dtypes.as_array(value)
    layout = Layout.for_shape(device.mesh, sharding, part.shape)
    spans = [_spans(layout, device.hosts, host) for host in range(device.hosts.count)]
    _check_separate(layout, spans)
    shared = spans.count(spans[device.host]) > 1
    told = (part.shape, fingerprint(part) if shared else None)
    peers = [host for host in range(device.hosts.count) if host != device.host]
    signature = f"distribute_local({dtypes.name_of(part.dtype)}, {layout.sharding})"
    heard = device.collectives.router.swap(signature, dict.fromkeys(peers, told), peers)
    heard[device.host] = told

    first: dict[_Spans, int] = {}
    for host, own in enumerate(spans):
        twin = first.setdefault(own, host)
        if heard[host] != heard[twin]:
            raise InvalidArgumentError(
                f"hosts {twin} and {host} hold the same blocks under the sharding "
                f"{layout.sharding}, but passed different parts: give them the same one"
            )
    shape = tuple(
        sum({own[dim]: heard[host][0][dim] for own, host in first.items()}.values())
        for dim in range(part.ndim)
    )
    cuts = cuts_of(layout, shape)
    for own, host in first.items():
        if (wanted := _shape_of(cuts, own)) != heard[host][0]:
            raise InvalidArgumentError(
                f"the hosts' parts add up to the shape {shape}, of which host {host} holds "
                f"{wanted}, but it passed {heard[host][0]}: a dimension of n over k devices is cut "
                "in steps of ceil(n / k), so only the last blocks may be short"
            )
    places = [_packed(*each) for each in zip(cuts.ranges, spans[device.host], strict=True)]

    def cut(at: tuple[slice, ...]) -> Array:
        box = zip(places, boxes.of_slices(at), strict=True)
        return part[boxes.index(tuple(place[span] for place, span in box))]

    return device.build(cut, shape, part.dtype, layout)


def _spans(layout: Layout, hosts: Hosts, host: int) -> _Spans:
    blocks = layout.blocks_on(hosts.devices(host))
    spans = tuple(tuple(sorted(set(parts))) for parts in zip(*blocks, strict=True))
    if math.prod(map(len, spans)) != len(blocks):
        raise _not_separate(layout)
    return spans


def _check_separate(layout: Layout, spans: Sequence[_Spans]) -> None:
    """In each dimension, two hosts hold the same block numbers or none in common."""
    for parts, held in zip(layout.parts, zip(*spans, strict=True), strict=True):
        if sum(map(len, set(held))) != parts:
            raise _not_separate(layout)


def _not_separate(layout: Layout) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"under {layout}, the hosts' blocks do not form separate rectangles: "
        "pass the whole array to worker.distribute instead"
    )


def _shape_of(cuts: Cuts, spans: _Spans) -> Shape:
    held = zip(cuts.ranges, spans, strict=True)
    return tuple(sum(ranges[at][1] - ranges[at][0] for at in own) for ranges, own in held)


def _packed(ranges: Ranges, held: Sequence[int]) -> dict[tuple[int, int], tuple[int, int]]:
    """Where each held range of a dimension lies, once they are put side by side."""
    ends = accumulate((ranges[at][1] - ranges[at][0] for at in held), initial=0)
    return dict(zip((ranges[at] for at in held), pairwise(ends), strict=True))
