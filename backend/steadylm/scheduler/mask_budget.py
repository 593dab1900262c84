"""Bounds the time that slow grammars add to a step, by letting their sequences take turns."""

from steadylm.scheduler.sequence import Sequence

SLOW_MASK_S = 0.00025
"""A sequence whose masks take less than this never waits."""
SLOW_MASKS_PER_STEP_S = 0.02


def has_slow_masks(sequence: Sequence) -> bool:
    return sequence.matcher is not None and sequence.matcher.mask_time_s >= SLOW_MASK_S


class MaskBudget:
    """It reads no clock: each matcher reports what its latest masks have cost."""

    def __init__(self) -> None:
        self._num_turns = 0

    def defer(self, running: list[Sequence]) -> set[Sequence]:
        """Return the sequences that sit out this step.

        The first of `running` never does. Among the rest, higher priorities go first, and then those that have waited
        longest. At least one of them runs.
        """
        with_grammar = [each for each in running[1:] if each.matcher is not None]
        slow = [each for each in with_grammar if has_slow_masks(each) and each.tokens_due == 1]
        slow.sort(key=lambda each: (each.account.priority, each.last_mask_turn))
        spent_s = 0.0
        for index, sequence in enumerate(slow):
            assert sequence.matcher is not None
            spent_s += sequence.matcher.mask_time_s
            if index and spent_s > SLOW_MASKS_PER_STEP_S:
                return set(slow[index:])
            sequence.last_mask_turn = self._num_turns = self._num_turns + 1
        return set()
