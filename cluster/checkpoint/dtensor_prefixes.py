"""The per-device prefixes of a DTensor save, by DTensor's own rule: the lowest holder writes."""

import itertools
import os
from collections.abc import Iterable, Sequence

from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.layout import Layout, Mesh
from cluster.storage.paths import PathLike


def device_prefix(prefix: str, device: int, size: int) -> str:
    return f"{prefix}_dev-{device:0{len(str(size))}d}-of-{size}"


def sharded_prefixes(
    prefix: PathLike,
    tensor_names: Sequence[str],
    shape_and_slices: Sequence[str],
    mesh_string: str,
    layout_strings: Sequence[str],
    local_shapes: Sequence[Sequence[int]],
) -> list[str]:
    """The prefixes under which a DTensor save writes its bundles, by rising device.

    DTensor writes empty blocks too, so for a tensor with no elements this can name more devices
    than `saving_spec` does.
    """
    if any(shape_and_slices):
        raise UnimplementedError(
            "the layouts say how tensors are sliced: leave every shape_and_slices entry empty"
        )
    mesh = Mesh.from_string(mesh_string)
    for what, given in (("layouts", layout_strings), ("local shapes", local_shapes)):
        if len(given) != len(tensor_names):
            raise InvalidArgumentError(
                f"there are {len(tensor_names)} tensor names but {len(given)} {what}: "
                "give one for each name"
            )
    layouts = {text: Layout.from_string(text) for text in dict.fromkeys(layout_strings)}
    savers: set[int] = set()
    for text, shape in dict.fromkeys(zip(layout_strings, map(tuple, local_shapes), strict=True)):
        savers.update(_dtensor_savers(mesh, layouts[text], shape))
    return [device_prefix(os.fspath(prefix), device, mesh.size) for device in sorted(savers)]


def _dtensor_savers(mesh: Mesh, layout: Layout, local_shape: Shape) -> Iterable[int]:
    if max(layout.parts, default=1) == 1:
        return [0]
    if layout.mesh.axes != mesh.axes:
        raise InvalidArgumentError(f"{layout} is not on {mesh}: save one mesh's tensors at a time")
    sizes = zip(layout.global_shape(local_shape), layout.parts, strict=True)
    return map(layout.holder, itertools.product(*(range(n if size else 1) for size, n in sizes)))
