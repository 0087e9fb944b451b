"""Which of a directory's checkpoints may go."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from cluster.checkpoint.directory.manifest import Divergence, Ranking
from cluster.core.errors import InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Retention:
    """The rules that say which steps are kept."""

    keep: int | None = None  # None keeps all
    keep_every: int | None = None
    ranking: Ranking | None = None
    keep_best: int = 0  # by that ranking

    @classmethod
    def of(cls, keep: Any = None, keep_every: Any = None, keep_best: Any = None) -> "Retention":
        """From a user's arguments."""
        given = {"keep": keep, "keep_every": keep_every}
        counts = [None if value is None else _count(name, value) for name, value in given.items()]
        match keep_best:
            case None:
                return cls(counts[0], counts[1])
            case {"metric": str(metric), **rest} if rest.keys() <= {"count", "mode"}:
                if (mode := rest.get("mode", "min")) in ("min", "max"):
                    best = _count("keep_best's count", rest.get("count", 1))
                    return cls(counts[0], counts[1], Ranking(metric, str(mode)), best)
        raise InvalidArgumentError(
            f"keep_best is {keep_best!r}: write it as {{'metric': 'loss', 'count': 2}}, and add "
            "'mode': 'max' if higher is better"
        )

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def expired(self, steps: Sequence[int], is_sound: Callable[[int], bool]) -> list[int]:
        """`steps` are in the order of saving, and the last has just become durable.

        One expires once `keep` sound ones were saved after it. Steps above the last are from a run
        that got further: they neither count nor expire until this run has passed them.
        """
        if self.keep is None:
            return []
        earlier, kept = [step for step in steps[:-1] if step < steps[-1]], 1
        while earlier and kept < self.keep:
            kept += is_sound(earlier.pop())
        return [step for step in earlier if not self.is_milestone(step)]


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise InvalidArgumentError(f"{name} is a whole number from 1, not {value!r}")
    return operator.index(value)


def track(
    known: list[Divergence] | None,
    with_nans: Collection[str],
    earlier: Sequence[str],
    is_sound: Callable[[str], bool],
) -> tuple[list[Divergence], Divergence | None]:
    """The divergences after a save whose tensors `with_nans` hold NaNs, and the one that is new.

    Each tensor is followed alone, so that a metric that has always been NaN hides nothing.
    `earlier` names the checkpoints in the order of saving.
    """
    new, lasting = set(with_nans), []
    for each in known or ():
        if tensors := [name for name in each.tensors if name in new]:
            lasting.append(Divergence(tensors, [name for name in each.before if name in earlier]))
            new.difference_update(tensors)
    if not new:
        return lasting, None
    sound = filter(is_sound, reversed(earlier))
    # Of checkpoints that were saved without a look for NaNs, any may be the last good one.
    onset = Divergence(sorted(new), list(islice(sound, None if known is None else 1)))
    return [*lasting, onset], onset
