"""The TPU generations, and the slice shapes that each one allows."""

import re
from dataclasses import dataclass

from cluster.core.errors import InvalidArgumentError

Chips = tuple[int, int, int]
HOST_BLOCK: Chips = (2, 2, 1)


@dataclass(frozen=True, slots=True)
class Generation:
    """How one generation is wired. `aliases` are what libtpu and Ray call it."""

    name: str
    rank: int
    devices_per_chip: int
    aliases: tuple[str, ...] = ()
    one_host_shapes: tuple[Chips, ...] = ()

    def host_block(self, chips: Chips) -> Chips:
        """The chips that one host owns in a slice of this shape."""
        return chips if chips in self.one_host_shapes else HOST_BLOCK

    def parse_shape(self, shape: str) -> Chips:
        """The chips along x, y and z of a shape such as `2x2x4`."""
        parts = shape.split("x") if isinstance(shape, str) else []
        if len(parts) != self.rank or not all(re.fullmatch("0*[1-9][0-9]{0,8}", p) for p in parts):
            example = "x".join("224"[-self.rank :])
            raise InvalidArgumentError(
                f"{shape!r} is not a {self.name} shape: give {self.rank} positive chip counts, "
                f"as in {self.name}:{example}"
            )
        x, y, z = [*map(int, parts), 1][:3]
        if (x, y, z) not in self.one_host_shapes and (x % 2 or y % 2):
            nearest = "x".join(map(str, (x + x % 2, y + y % 2, z)[: self.rank]))
            raise InvalidArgumentError(
                f"{self.name}:{shape} does not divide into hosts of 2x2 chips: the first two "
                f"numbers must be even, as in {self.name}:{nearest}"
            )
        return x, y, z


_SMALL_SLICES = ((1, 1, 1), (2, 4, 1))
GENERATIONS = (
    Generation("v2", rank=2, devices_per_chip=2),
    Generation("v3", rank=2, devices_per_chip=2),
    Generation("v4", rank=3, devices_per_chip=1),
    Generation("v5e", 2, 1, aliases=("v5litepod",), one_host_shapes=_SMALL_SLICES),
    Generation("v5p", rank=3, devices_per_chip=1),
    Generation("v6e", rank=2, devices_per_chip=1, one_host_shapes=_SMALL_SLICES),
    Generation("v7x", rank=3, devices_per_chip=2, aliases=("tpu7x",)),
)


def find_generation(name: str) -> Generation:
    for generation in GENERATIONS:
        if name == generation.name or name in generation.aliases:
            return generation
    known = ", ".join(generation.name for generation in GENERATIONS)
    raise InvalidArgumentError(f"unknown TPU generation {name!r}: use one of {known}")


def split_slice(text: str) -> tuple[str, str]:
    """The generation and shape of `v4:2x2x2`, whatever its case and spacing."""
    tidy = text.lower().replace("\N{MULTIPLICATION SIGN}", "x")
    generation, colon, shape = tidy.partition(":")
    if not colon:
        pod_type = re.fullmatch(r"\s*\w+-\d+\s*", tidy)
        reason = "is a pod type, which does not fix a shape" if pod_type else "is not a slice"
        raise InvalidArgumentError(
            f"{text!r} {reason}: write GENERATION:SHAPE, as in v4:2x2x2 or v5e:4x4"
        )
    return generation.strip(), "x".join(part.strip() for part in shape.split("x"))
