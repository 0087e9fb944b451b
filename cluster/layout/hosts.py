"""Which host holds which position of a mesh, and which slice each host is in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Hosts:
    """`count` hosts of `devices_each` devices, numbered slice by slice.

    `positions` has each device's position in the mesh, host by host. A mesh that follows a slice's
    wiring scatters a host's devices. Without it, each host holds consecutive positions.
    """

    count: int
    devices_each: int
    slices: int = 1
    positions: tuple[int, ...] | None = field(default=None, hash=False, repr=False)

    @property
    def per_slice(self) -> int:
        return self.count // self.slices

    def devices(self, host: int) -> Sequence[int]:
        """The host's positions, in the order of its devices. It can be hashed."""
        start, stop = host * self.devices_each, (host + 1) * self.devices_each
        return range(start, stop) if self.positions is None else self.positions[start:stop]

    def host_of(self, position: int) -> int:
        device = position if self.positions is None else self._devices[position]
        return device // self.devices_each

    @cached_property
    def _devices(self) -> dict[int, int]:
        return {position: device for device, position in enumerate(self.positions or ())}
