"""Which tokens a request allows next. Grammars and bad words are followed on the host."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from steadylm.scheduling.plan import Admission

NEVER = 2**62


class Mask:
    def __init__(self, admission: Admission, vocab_size: int) -> None:
        request = admission.request
        self._matcher, self._vocab_size = admission.matcher, vocab_size
        self._prompt_length, self._end_tokens = len(request.prompt_ids), list(request.sampling.stop_token_ids)
        self._min_length = self._prompt_length + request.sampling.min_tokens
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in request.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._ban_lengths = {len(prefix) for prefix in self._banned_after}
        self.follows_tokens = self._matcher is not None or any(self._ban_lengths)
        self.history: list[int] = admission.tokens.tolist() if self.follows_tokens else []
        """The sequence's tokens, if they matter. The sampler adds each as it arrives."""

    def holds_until(self, length: int) -> int:
        """The length at which the mask for this one may be out of date."""
        return length + 1 if self.follows_tokens else self._min_length if length < self._min_length else NEVER

    def bits(self, length: int) -> NDArray[np.uint8]:
        history, may_end = self.history, length >= self._min_length
        assert len(history) == length or not self.follows_tokens, "the last token has not arrived"
        if self._matcher is None:
            allowed = np.ones(self._vocab_size, np.bool_)
        else:
            self._matcher.consume(history[self._prompt_length + self._matcher.num_consumed :])
            allowed, accepting = self._matcher.next_tokens()
            allowed[self._end_tokens] = False
            may_end = accepting and (may_end or not allowed.any())  # a grammar that is complete overrules min_tokens
        allowed[self._end_tokens] = may_end
        for count in self._ban_lengths:
            allowed[self._banned_after.get(tuple(history[len(history) - count :]), [])] = False
        return np.packbits(allowed[: self._vocab_size], bitorder="little")
