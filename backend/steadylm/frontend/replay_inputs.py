"""The checks that a request's inputs get if it asks for a replay of a claimed output."""

from steadylm.protocol.errors import ErrorCode, RequestError
from steadylm.protocol.fields import InputRow, input_fields
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.request import GenerationOptions, ResponseOptions, SamplingParams


def claimed_ids(
    row: InputRow, generation: GenerationOptions, options: ResponseOptions, sampling: SamplingParams, room: int
) -> tuple[int, ...]:
    """The tokens to check, or none for an ordinary request. `room` is what the prompt leaves of the context."""
    padded = generation.replay_ids
    claim = padded[: padded.index(NO_TOKEN)] if NO_TOKEN in padded else padded
    if len(claim) + padded.count(NO_TOKEN) < len(padded):
        raise RequestError.invalid("replay_ids", f"has -1 at index {len(claim)}, but -1 is only for padding at the end")
    if not claim:
        if padded:
            raise RequestError.invalid("replay_ids", "has only padding; a replay needs at least 1 token")
        if generation.replay_sample_index:
            raise RequestError.invalid("replay_sample_index", "needs replay_ids, with at least 1 token")
        return ()
    if options.beam_width > 1:
        raise RequestError.invalid("replay_ids", "cannot go with a beam search; to check one, run it again")
    if options.num_return_sequences > 1:
        problem = "must be 1 with replay_ids, which is one sample; name that with replay_sample_index"
        raise RequestError.invalid("num_return_sequences", problem)
    if generation.resumed_ids or generation.resumed_lengths:
        raise RequestError.invalid("replay_ids", "cannot go with resumed_ids or resumed_lengths; send it again whole")
    if sampling.temperature and not input_fields(SamplingParams)["seed"].spelling_in(row):
        raise RequestError.invalid("seed", "is needed with replay_ids, unless the request is greedy; see return_seed")
    claim = claim[: sampling.max_tokens]  # the output ends there, whatever is claimed
    if len(claim) > room:
        problem = f"has {len(claim)} tokens; the limit is {room}, as prompt and output together must fit in max_seq_len"
        raise RequestError.invalid("replay_ids", problem, ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    return claim
