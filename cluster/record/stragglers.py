"""Finds a host that is steadily slower than its peers.

In lockstep every host's step takes as long. So what counts is the time in which it waits for
nobody: that is longest on the host for which the others wait.
"""

from collections import defaultdict, deque
from statistics import median, median_low

from cluster.core import wording
from cluster.record.events import Pace, SlowHost

_SAMPLES_KEPT = 40
_SLOWER = 1.25  # times the usual, in three samples of four
_SHARE_OF_STEP, _LEAST_SECONDS = 0.1, 0.002  # a smaller difference is not worth a name


class Stragglers:
    """For one program. Each host is named once."""

    def __init__(self) -> None:
        self._paces: dict[int, deque[Pace]] = defaultdict(lambda: deque(maxlen=_SAMPLES_KEPT))
        self._named: set[int] = set()
        self._has_news = False

    def add(self, pace: Pace) -> None:
        self._paces[pace.host].append(pace)
        self._has_news = True

    def found(self, is_last_look: bool = False) -> list[SlowHost]:
        if not (self._has_news or is_last_look):
            return []
        self._has_news, least = False, 3 if is_last_look else 8
        working = {h: sorted(p.working for p in each) for h, each in self._paces.items() if each}
        usual, slow = median_low([*map(median, working.values())] or [0.0]), []
        for host, samples in working.items():
            if len(samples) >= least and host not in self._named:
                mostly, step = samples[len(samples) // 4], self._paces[host][-1].seconds
                margin = max(_SHARE_OF_STEP * step, _LEAST_SECONDS)
                if mostly > max(_SLOWER * usual, usual + margin):
                    self._named.add(host)
                    slow.append(SlowHost(host, median(samples), usual))
        return slow


def slowness(slow: SlowHost) -> str:
    return (
        f"host {slow.host} is steadily slower than its peers: it works for "
        f"{wording.duration(slow.seconds)} on a step, and they for {wording.duration(slow.usual)}"
    )
