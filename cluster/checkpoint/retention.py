"""Which of a directory's checkpoints may go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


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
