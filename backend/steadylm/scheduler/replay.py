"""`ReplaySequence`: checks a claimed output in one prefill, by teacher forcing.

The sequence is prefilled like one that resumes with all of its claim but the last token. At each position of the claim,
`runner/replay.py` samples as generation would, and the scheduler compares that token with the claimed one. The last
position is sampled like the end of any prefill. For the prompt `a b` and the claim `x y z`:

    computed:  a  b  x  y
    sampled:      x  y  z

Up to the first difference, every position has seen just what generation would have given it. So those samples are the
request's true output, and the sequence ends with the one that differs. Later samples are discarded.

A false claim cannot poison the prefix cache. Keys are hashes of the tokens that were computed, as for any prompt.
"""

from array import array

from steadylm.protocol.outputs import FinishReason, TokenOutput, TopLogprob
from steadylm.protocol.request import SequenceRequest
from steadylm.scheduler.fair_share import Account
from steadylm.scheduler.output import Matcher
from steadylm.scheduler.sequence import Sequence


class ReplaySequence(Sequence):
    """`tokens` has the claim from the start, and `settled` catches up with it."""

    def __init__(
        self,
        request: SequenceRequest,
        matcher: Matcher | None,
        account: Account,
        max_seq_len: int,
        block_size: int,
        root_key: bytes,
        lookahead: int = 0,
    ) -> None:
        super().__init__(request, matcher, account, max_seq_len, block_size, root_key, lookahead)
        claim = request.replay_ids[: self.max_length - self.prompt_length]
        assert request.output_ids == claim[:-1][: len(request.output_ids)], "it resumes only within its claim"
        self.tokens = array("i", request.prompt_ids + claim[:-1])
        self.length, self.max_length = len(self.tokens), len(self.tokens) + 1

    def append_token(self, token: int, logprob: float, top_logprobs: tuple[TopLogprob, ...]) -> TokenOutput:
        claimed = self.request.replay_ids[len(self.settled) - self.prompt_length]
        output = super().append_token(token, logprob, top_logprobs)
        if token == claimed or output.finish_reason:
            return output
        return output._replace(finish_reason=FinishReason.LENGTH)
