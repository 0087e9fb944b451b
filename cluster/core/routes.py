"""How every host reaches every other while it writes to only a few.

The hosts are cut into groups, each group into smaller ones, and so on down to single hosts. At
each stage a host hands what is bound for another group to its partner there.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

FAN = 16  # up to this many hosts write straight to each other


@dataclass(frozen=True, slots=True)
class Stage:
    """One host's view. It is among its own partners and sources, and both rise."""

    starts: tuple[int, ...]  # each group's first place in the line
    partners: tuple[int, ...]  # one in each group
    sources: range  # the hosts that have this one as a partner
    size: int  # of the line of hosts that the groups cut up
    stride: int = 1  # from one host of that line to the next

    def towards(self, host: int) -> int:
        return self.partners[bisect_right(self.starts, host // self.stride % self.size) - 1]

    def moved(self, first: int, stride: int) -> "Stage":
        """The same stage among the hosts `first`, `first + stride`, and so on."""
        line = range(first, first + self.size * stride, stride)
        sources = line[self.sources.start : self.sources.stop : self.sources.step]
        return Stage(
            self.starts, tuple(line[at] for at in self.partners), sources, self.size, stride
        )


@lru_cache(maxsize=4096)
def plan_stages(count: int, host: int) -> tuple[Stage, ...]:
    """Every host has equally many."""
    depth = next(depth for depth in range(1, count + 1) if FAN**depth >= count)
    span, stages = range(count), []
    for left in range(depth, 0, -1):
        ways = next(ways for ways in range(1, FAN + 1) if ways**left >= len(span))
        cuts = [span.start + len(span) * i // ways for i in range(ways + 1)]
        groups = [range(*bounds) for bounds in pairwise(cuts)]
        own = next(group for group in groups if host in group)
        partners = tuple(group[(host - group.start) % len(group)] for group in groups)
        sources = span[(host - span.start) % len(own) :: len(own)]
        stages.append(Stage(tuple(cuts[:-1]), partners, sources, count))
        span = own
    return tuple(stages)


@lru_cache(maxsize=4096)
def plan_stages_by_slice(count: int, host: int, slices: int) -> tuple[Stage, ...]:
    """Inside the host's slice, and then among the hosts that have its place in each slice."""
    if slices == 1:
        return plan_stages(count, host)
    own, place = divmod(host, size := count // slices)
    inside = (stage.moved(own * size, 1) for stage in plan_stages(size, place) if size > 1)
    return (*inside, *(stage.moved(place, size) for stage in plan_stages(slices, own)))
