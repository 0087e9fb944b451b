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

    starts: tuple[int, ...]  # each group's first host
    partners: tuple[int, ...]  # one in each group
    sources: range  # the hosts that have this one as a partner

    def towards(self, host: int) -> int:
        return self.partners[bisect_right(self.starts, host) - 1]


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
        stages.append(Stage(tuple(cuts[:-1]), partners, sources))
        span = own
    return tuple(stages)
