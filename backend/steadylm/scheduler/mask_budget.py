"""Bounds the time that slow grammars add to a step, by letting their sequences take turns."""

from steadylm.scheduler.sequence import Sequence

SLOW_MASK_S = 0.00025
"""A sequence whose masks take less than this never waits."""
SLOW_MASKS_PER_STEP_S = 0.02


class MaskBudget:
    """It reads no clock: each matcher reports what its latest masks have cost."""

    def __init__(self) -> None:
        self._num_turns = 0
        self._left_s = SLOW_MASKS_PER_STEP_S

    def start_step(self, running: list[Sequence]) -> set[Sequence]:
        """Return the sequences that sit out this step.

        The first of `running` never does. Among the rest, higher priorities go first, and then those that have waited
        longest. At least one of them runs.
        """
        self._left_s = SLOW_MASKS_PER_STEP_S
        with_grammar = [each for each in running[1:] if each.matcher is not None]
        slow = [each for each in with_grammar if _slow_mask_s(each) and each.tokens_due == 1]
        slow.sort(key=lambda each: (each.account.priority, each.last_mask_turn))
        for index, sequence in enumerate(slow):
            self._left_s -= _slow_mask_s(sequence)
            if index and self._left_s < 0:
                return set(slow[index:])
            sequence.last_mask_turn = self._num_turns = self._num_turns + 1
        return set()

    def limit_draft(self, sequence: Sequence, size: int) -> int:
        """Each accepted draft token needs one more mask. Return how many tokens fit the time left, and reserve it."""
        if mask_s := _slow_mask_s(sequence):
            size = min(size, int(max(self._left_s, 0) / mask_s))
            self._left_s -= size * mask_s
        return size


def _slow_mask_s(sequence: Sequence) -> float:
    """The expected time for the sequence's next mask, or 0 if that is not slow."""
    time_s = sequence.matcher.mask_time_s if sequence.matcher else 0
    return time_s if time_s >= SLOW_MASK_S else 0
