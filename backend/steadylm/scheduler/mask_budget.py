"""Bounds the time that slow grammars add to a step, by letting their sequences take turns."""

from steadylm.scheduler.sequence import Sequence

SLOW_MASK_S = 0.00025
"""A sequence whose masks take less than this never waits."""
SLOW_MASKS_PER_STEP_S = 0.02
MAX_REPLAY_MASKS = 64
"""The most grammar masks that one replay may compute in a step.

A grammar can become slow at any token, and the scheduler learns that only after the step. This bounds that step's time.
"""


class MaskBudget:
    """It reads no clock: each matcher reports what its latest masks have cost."""

    def __init__(self) -> None:
        self._num_turns = 0
        self._left_s = SLOW_MASKS_PER_STEP_S
        self._replay_share_s = 0.0  # what each replay with slow masks may spend in this step, beyond its first mask

    def start_step(self, running: list[Sequence]) -> set[Sequence]:
        """Return the sequences that sit out this step.

        The first of `running` never does. Among the rest, higher priorities go first, and then those that have waited
        longest. At least one of them runs.
        """
        self._left_s = SLOW_MASKS_PER_STEP_S
        slow = [each for each in running if each.matcher is not None and _slow_mask_s(each) and _needs_mask(each)]
        deferred = self._take_turns([each for each in slow if each is not running[0]])
        self._replay_share_s = 0.0
        if num_replays := sum(1 for each in slow if each.num_claimed):  # they leave nothing for drafts
            self._replay_share_s, self._left_s = max(self._left_s, 0) / num_replays, 0
        return deferred

    def limit_replay(self, sequence: Sequence, count: int) -> int:
        """Each claimed position needs a mask. Return how much of a chunk of `count` tokens has time for its masks."""
        if sequence.matcher is None or not sequence.num_claimed:
            return count
        num_masks = MAX_REPLAY_MASKS
        if mask_s := _slow_mask_s(sequence):
            num_masks = min(num_masks, 1 + int(self._replay_share_s / mask_s))
        return min(count, _tokens_before_claim(sequence) + num_masks)

    def limit_draft(self, sequence: Sequence, size: int) -> int:
        """Each accepted draft token needs one more mask. Return how many tokens fit the time left, and reserve it."""
        if mask_s := _slow_mask_s(sequence):
            size = min(size, int(max(self._left_s, 0) / mask_s))
            self._left_s -= size * mask_s
        return size

    def _take_turns(self, slow: list[Sequence]) -> set[Sequence]:
        slow.sort(key=lambda each: (each.account.priority, each.last_mask_turn))
        for index, sequence in enumerate(slow):
            self._left_s -= _slow_mask_s(sequence)
            if index and self._left_s < 0:
                return set(slow[index:])
            sequence.last_mask_turn = self._num_turns = self._num_turns + 1
        return set()


def _tokens_before_claim(sequence: Sequence) -> int:
    """The tokens that a replay computes before the first whose logits it samples from."""
    return max(len(sequence.settled) - 1 - sequence.num_computed, 0)


def _needs_mask(sequence: Sequence) -> bool:
    """Whether the next token that the sequence computes is one that it samples after."""
    return sequence.tokens_due == 1 or (sequence.num_claimed > 0 and not _tokens_before_claim(sequence))


def _slow_mask_s(sequence: Sequence) -> float:
    """The expected time for the sequence's next mask, or 0 if that is not slow."""
    time_s = sequence.matcher.mask_time_s if sequence.matcher else 0
    return time_s if time_s >= SLOW_MASK_S else 0
