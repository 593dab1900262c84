"""`TokenBudget`: how the tokens of one step are divided among the priorities, from the highest down."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass(slots=True)
class TokenBudget:
    left: int
    """The step's tokens that nobody has been given."""
    prefill_limit_from: Callable[[int], int]
    """The step's limit on the tokens of long prompts, if it has a chunk that begins at the given position."""
    prefill_left: int = field(init=False)
    """How many more tokens may go to long prompts."""
    _prefill_limit: int = field(init=False)
    """The lowest that `prefill_limit_from` has given for a chunk of this step."""
    _step_cap: int = 0
    """What the current priority may still spend before it takes the tokens that lower ones need."""
    _prefill_cap: int = 0
    """What it may still spend under the limit on prefill."""

    def __post_init__(self) -> None:
        self._prefill_limit = self.prefill_left = self.prefill_limit_from(0)

    @property
    def allowance(self) -> int:
        """What the current priority may still spend, beyond one token for each of its running sequences."""
        return min(self._step_cap, self._prefill_cap)

    @property
    def for_encoder(self) -> int:
        """The vision tower gets what prompts have left of their limit, and at least a quarter, so it cannot starve."""
        return max(self.prefill_left, self._prefill_limit // 4)

    def start_priority(self, num_running: int, num_lower: int, next_prompts: Iterable[int]) -> int:
        """Sets the allowance of the next priority. Returns the part of it that is kept for short prompts.

        One token is set aside for each running sequence, so that no prompt can stall a stream. The priority also leaves
        a token for each of the `num_lower` sequences of lower priority, but may always use a quarter of what is left.
        The last of those sequences then skip the step.

        `next_prompts` are the lengths of its waiting sequences. Those that fit whole in a quarter of what is left are
        short, and need not wait for a long prefill to end.
        """
        self.left -= num_running
        for_short_prompts = 0
        for length in next_prompts:
            if for_short_prompts + length > self.left // 4:
                break
            for_short_prompts += length
        self._step_cap = max(self.left - num_lower, math.ceil(self.left / 4))
        self._prefill_cap = self.prefill_left + for_short_prompts
        return for_short_prompts

    def leave_only(self, num_lower: int) -> None:
        """Takes back the tokens that were left for sequences of lower priority which have been preempted since."""
        self._step_cap = max(self._step_cap, self.left - num_lower)

    def start_chunk(self, position: int) -> None:
        """Lowers the step's limit to that of a chunk at `position`, where attention makes tokens slower.

        What earlier chunks have spent counts against the new limit. For example, if the limit falls from 288 to 128
        after 100 tokens, 28 are left.
        """
        if self.prefill_left and (limit := self.prefill_limit_from(position)) < self._prefill_limit:
            cut = min(self._prefill_limit - limit, self.prefill_left)
            self._prefill_limit = limit
            self.prefill_left -= cut
            self._prefill_cap -= cut

    def spend_on_prefill(self, count: int) -> None:
        self.left -= count
        self._step_cap -= count
        self._prefill_cap = max(self._prefill_cap - count, 0)
        self.prefill_left = max(self.prefill_left - count, 0)

    def spend_on_decode(self) -> None:
        """A preempted sequence resumes with all but its last token cached. That token is not charged as prefill."""
        self.left -= 1
        self._step_cap -= 1
