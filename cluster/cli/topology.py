"""`podslice topology`."""

from json import dumps
from typing import Annotated

import typer


def topology(
    slice: Annotated[str, typer.Argument(help="GENERATION:SHAPE, such as v4:2x2x4 or v5e:4x4.")],
    json: Annotated[bool, typer.Option("--json", help="Print every device, as JSON.")] = False,
) -> None:
    """Draw the hosts and chips of a TPU slice."""
    from cluster.cli.topology_text import draw
    from cluster.core.generations import find_generation, split_slice
    from cluster.core.topology import Topology

    generation, shape = split_slice(slice)
    layout = Topology.for_slice(generation, shape)
    name = f"{find_generation(generation).name}:{shape}"
    if not json:
        draw(name, layout)
        return
    report = {
        "slice": name,
        "mesh_shape": layout.mesh_shape,
        "num_tasks": layout.num_tasks,
        "devices_per_task": layout.devices_per_task,
        "device_coordinates": layout.device_coordinates.tolist(),
        "device_ids": layout.device_ids().tolist(),
    }
    print(dumps(report))
