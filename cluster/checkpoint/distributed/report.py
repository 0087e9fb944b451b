"""What a save says of itself."""

from dataclasses import dataclass, field

from cluster.core import wording


@dataclass(frozen=True, slots=True)
class DeviceReport:
    host: int
    device: int
    blocks: int
    size: int
    host_seconds: float = field(compare=False)  # in which its host wrote all of its shards


@dataclass(frozen=True, slots=True)
class SaveReport:
    """Who saved what. It can be passed wherever the prefix can."""

    prefix: str
    tensors: int
    devices: tuple[DeviceReport, ...]
    seconds: float

    def __fspath__(self) -> str:
        return self.prefix

    def __str__(self) -> str:
        size = wording.byte_size(sum(device.size for device in self.devices))
        writers = wording.count(len(self.devices), "device")
        return (
            f"saved {wording.count(self.tensors, 'tensor')} ({size}) from {writers} "
            f"to {self.prefix} in {self.seconds:.2f} s"
        )

    def table(self) -> str:
        return "\n".join(
            f"  host {each.host}, device {each.device}: {wording.count(each.blocks, 'block')}, "
            f"{wording.byte_size(each.size)}"
            for each in self.devices
        )
