"""DTensor's ops, which name their layouts. Those must be on a mesh with the device's axes."""

import numpy as np

from cluster.core.errors import InvalidArgumentError
from cluster.layout import Layout
from cluster.spmd.rules.table import Outcome, rule
from cluster.spmd.shards import Shards
from cluster.spmd.site import Site


def _laid_out(site: Site, shards: Shards, text: str) -> Shards:
    layout, mesh = Layout.from_string(text), site.device.mesh
    if layout.mesh.axes != mesh.axes:
        raise InvalidArgumentError(f"{layout} is not on {mesh}: use that mesh, or run on a CPU")
    return site.relayout(shards, site.device.layout_for(layout.sharding, shards.shape).sharding)


@rule("Relayout")
def relayout(site: Site) -> Outcome:
    return [_laid_out(site, site.inputs[0], site.attrs["layout"])]


@rule("RelayoutLike")
def relayout_like(site: Site) -> Outcome:
    value, like = site.inputs
    return [
        site.relayout(value, site.device.layout_for(like.layout.sharding, value.shape).sharding)
    ]


@rule("CopyToMesh")
def copy_to_mesh(site: Site) -> Outcome:
    return site.inputs


@rule("DTensorRestoreV2")
def restore(site: Site) -> Outcome:
    arrays = site.kernel([site.read(index) for index in range(3)])
    pairs = zip(arrays, site.attrs["input_layouts"], strict=True)
    return [_laid_out(site, site.device.whole(array), text) for array, text in pairs]


@rule("DTensorShardedPrefix")
def sharded_prefix(site: Site) -> Outcome:
    """It needs only the shape of a block, so nothing is gathered."""
    blocks = [
        np.broadcast_to(np.zeros((), each.dtype), each.layout.local_shape(each.shape))
        for each in site.inputs[5:]
    ]
    return list(map(site.device.whole, site.kernel([*map(site.read, range(5)), *blocks])))
