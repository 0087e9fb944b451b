"""Which host holds which device."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Hosts:
    """`count` hosts that each hold `devices_each` consecutive positions of a mesh."""

    count: int
    devices_each: int

    def devices(self, host: int) -> range:
        return range(host * self.devices_each, (host + 1) * self.devices_each)

    def host_of(self, device: int) -> int:
        return device // self.devices_each
