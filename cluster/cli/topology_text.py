"""The hosts and chips of a slice, drawn."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from rich.columns import Columns
from rich.console import Console, RenderableType
from rich.panel import Panel
from rich.text import Text

from cluster.core import wording
from cluster.core.topology import Topology, describe

MAX_HOSTS_IN_DETAIL = 32
MAX_HOSTS_ON_MAP = 4096
MAX_SLICES_LISTED = 16

_COLORS = ("cyan", "magenta", "green", "yellow")


def draw(name: str, layout: Topology, slices: int) -> None:
    """`layout` is that of one slice."""
    console = Console(highlight=False)
    console.print(Text.assemble((name, "bold"), f": {describe(layout)}"))
    if slices > 1:
        console.print(f"{slices:,} such slices, of which the first is drawn:")
        for index in range(min(slices, MAX_SLICES_LISTED)):
            hosts = range(index * layout.num_tasks, (index + 1) * layout.num_tasks)
            console.print(f"  slice {index}: {wording.numbered('host', hosts)}")
        if slices > MAX_SLICES_LISTED:
            console.print("  and so on")
    for part in _drawing(layout, console.width):
        console.print(part)


def _drawing(layout: Topology, width: int) -> Iterator[RenderableType]:
    """The most detailed picture that fits: chips, else hosts, else a sentence."""
    corners = layout.device_coordinates[:, 0, :3]
    planes, rows, across = (len(np.unique(corners[:, axis])) for axis in (2, 1, 0))
    hosts = np.arange(layout.num_tasks).reshape(planes, rows, across)
    frame = 4
    if layout.num_tasks <= MAX_HOSTS_IN_DETAIL:
        pictures = [_chips(layout, plane) for plane in hosts]
        if _width(pictures[0]) + frame <= width:
            yield _side_by_side(pictures)
            yield Text("Chips by host, with their device ids; x runs across and y down.", "dim")
            return
    digits = len(str(layout.num_tasks - 1))
    if layout.num_tasks <= MAX_HOSTS_ON_MAP and across * (digits + 1) + frame <= width:
        lines = [[" ".join(f"{h:>{digits}}" for h in row) for row in plane] for plane in hosts]
        yield _side_by_side([Text("\n".join(plane)) for plane in lines])
        yield Text("Each number is a host of 2x2 chips; x runs across and y down.", "dim")
    else:
        yield Text(
            f"Too large to draw. Hosts of 2x2 chips form a {across}x{rows}x{planes} grid, "
            "numbered along x, then y, then z."
        )
    yield Text("--json lists every device.", "dim")


def _side_by_side(planes: list[Text]) -> RenderableType:
    if len(planes) == 1:
        return Panel.fit(planes[0], border_style="dim")
    return Columns(
        Panel.fit(plane, title=f"z={z}", border_style="dim") for z, plane in enumerate(planes)
    )


def _width(picture: Text) -> int:
    return max(map(len, picture.plain.splitlines()))


def _chips(layout: Topology, hosts: NDArray[np.int64]) -> Text:
    """One plane: each host's name above its block of chips."""
    x, _, _, cores = layout.mesh_shape
    ids = layout.device_ids()
    digits = len(str(ids.max()))
    blocks = ids.reshape(layout.num_tasks, -1, x // hosts.shape[1], cores)

    def block(host: int) -> list[str]:
        rows = (
            " ".join("[" + " ".join(f"{i:>{digits}}" for i in chip) + "]" for chip in row)
            for row in blocks[host]
        )
        lines = [f"host {host}", *rows]
        return [line.ljust(max(map(len, lines))) for line in lines]

    bands = []
    for j, row in enumerate(hosts):
        styles = [_COLORS[(i + 2 * j) % len(_COLORS)] for i in range(len(row))]
        lines = zip(*map(block, row), strict=True)
        bands.append(Text("\n").join(Text("   ").join(map(Text, line, styles)) for line in lines))
    return Text("\n\n").join(bands)
