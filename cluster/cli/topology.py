"""`podslice topology`."""

from json import dumps
from typing import Annotated

import typer

from cluster.core.errors import InvalidArgumentError


def topology(
    slice: Annotated[
        str, typer.Argument(help="GENERATION:SHAPE, such as v4:2x2x4 or v5e:4x4, or a launch file.")
    ],
    slices: Annotated[
        int | None, typer.Option(min=1, help="How many slices. By default one, or the file's most.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every device, as JSON.")] = False,
) -> None:
    """Draw the hosts and chips of a job's TPU slices."""
    from cluster.cli.topology_text import draw
    from cluster.core.generations import find_generation, split_slice
    from cluster.core.topology import Topology

    slice, count = _of_file(slice) if slice.endswith((".yaml", ".yml")) else (slice, 1)
    generation, shape = split_slice(slice)
    one, count = Topology.for_slice(generation, shape), slices or count
    layout, name = one.stacked(count), f"{find_generation(generation).name}:{shape}"
    if not json:
        draw(name, one, count)
        return
    report = {
        "slice": name,
        "slices": count,
        "mesh_shape": layout.mesh_shape,
        "num_tasks": layout.num_tasks,
        "devices_per_task": layout.devices_per_task,
        "device_coordinates": layout.device_coordinates.tolist(),
        "device_ids": layout.device_ids().tolist(),
    }
    print(dumps(report))


def _of_file(file: str) -> tuple[str, int]:
    from cluster.config.loading import Draft

    config = Draft(file).check(require_variables=False)
    if config.slice is None:
        raise InvalidArgumentError(f"{file} names no slice. Add a line such as `slice: v4:2x2x2`.")
    return config.slice, config.slice_count
