"""Which of a directory's checkpoints may go."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice

from cluster.checkpoint.directory.manifest import Divergence


@dataclass(frozen=True, slots=True)
class Retention:
    keep: int | None = None  # None keeps all
    keep_every: int | None = None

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
        return [step for step in earlier if not self.keep_every or step % self.keep_every]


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
