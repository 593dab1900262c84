"""The checks and defaults that a request's inputs get if it asks for a beam search."""

import dataclasses

from steadylm.protocol.beam_search import MAX_BEAM_END_TOKENS, NO_SAMPLING_VALUES, EarlyStopping, why_not_with_beams
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import InputRow, input_fields
from steadylm.protocol.request import GenerationOptions, ResponseOptions, SamplingParams

_LENGTH_PENALTY = input_fields(GenerationOptions)["length_penalty"].spellings


def response_options(options: ResponseOptions, row: InputRow, max_beam_width: int) -> ResponseOptions:
    """Like TensorRT-LLM, return every beam by default. A stream has one, as a client may join all that it receives."""
    width, count = options.beam_width, options.num_return_sequences
    if width > max_beam_width:
        raise RequestError.invalid("beam_width", f"must be at most {max_beam_width} (max_beam_width), not {width}")
    if count > width:
        raise RequestError.invalid("num_return_sequences", f"must be at most beam_width, which is {width}, not {count}")
    if "num_return_sequences" in row or options.stream:
        return options
    return dataclasses.replace(options, num_return_sequences=width)


def check_row(row: InputRow) -> None:
    """Refuse what a beam search cannot honour."""
    for name in NO_SAMPLING_VALUES:
        spelling = input_fields(SamplingParams)[name].spelling_in(row)
        if spelling and (problem := why_not_with_beams(name, row[spelling][0])):
            raise RequestError.invalid(spelling, problem)
    if any(row.get("guided_decoding_guide_type", ())):
        problem = "cannot go with a beam search, as beams follow no grammar; leave out one of the two"
        raise RequestError.invalid("guided_decoding_guide_type", problem)
    if any(row.get("return_prompt_scores", ())):
        problem = "cannot score the prompt of a beam search; score it in a request of its own"
        raise RequestError.invalid("return_prompt_scores", problem)


def check_end_tokens(sampling: SamplingParams) -> None:
    if (count := len(sampling.stop_token_ids)) > MAX_BEAM_END_TOKENS:
        problem = f"brings the end tokens to {count}; the limit in a beam search is {MAX_BEAM_END_TOKENS}"
        raise RequestError.invalid("stop_token_ids", problem)


def early_stopping(generation: GenerationOptions, row: InputRow) -> EarlyStopping:
    if not generation.never_stop_early:
        return EarlyStopping.TRUE if generation.early_stopping else EarlyStopping.FALSE
    if any(row.get("early_stopping", ())):
        raise RequestError.invalid("never_stop_early", "cannot go with an early_stopping of true; send only one")
    return EarlyStopping.NEVER


def without_unused_inputs(row: InputRow) -> InputRow:
    """Without beams, the length penalty is not read. TensorRT-LLM's clients always send one, under either name."""
    if row.get("beam_width", [1]) != [1] or not any(name in row for name in _LENGTH_PENALTY):
        return row
    return {name: values for name, values in row.items() if name not in _LENGTH_PENALTY}
