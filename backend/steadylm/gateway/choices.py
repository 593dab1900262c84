"""What completions and chat completions share: several choices, sent in one response or as a stream of chunks."""

import math
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Literal

from pydantic import Field

from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import Generation, Logprobs, OutputDelta
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.logprobs import output_logprobs, vllm_prompt_logprobs
from steadylm.gateway.request_body import JsonObject, SamplingBody, StreamOptions, bounded_like
from steadylm.gateway.response_format import StructuredOutputFields, structured_output_inputs
from steadylm.gateway.vllm_fields import VllmFields
from steadylm.protocol.beam_search import NO_SAMPLING_VALUES, why_not_with_beams
from steadylm.protocol.response import ServerInfo

_MAX_ECHOED = {"characters": 2**23, "tokens": 2**19}


class ChoicesBody(SamplingBody, StructuredOutputFields, VllmFields):
    n: int = bounded_like("num_return_sequences", 1)
    best_of: int | None = bounded_like("num_return_sequences")
    use_beam_search: bool = Field(False, description="Return the best `n` beams of a search of width `best_of`.")
    length_penalty: float | None = Field(None, description="For beam search. The default is 1.")
    early_stopping: bool | Literal["never"] | None = Field(None, description="For beam search. The default is false.")

    @property
    def num_samples(self) -> int:
        """How many outputs the server sends for each prompt."""
        return self.n if self.use_beam_search else self.best_of or self.n

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {
            "beam_width": "best_of" if self.best_of else "n",
            "return_token_scores": "best_of" if self.num_samples > self.n else "logprobs",
            "return_prompt_scores": "logprobs" if self.prompt_logprobs is None else "prompt_logprobs",
            "guided_decoding_guide": self.output_field,
            "guided_decoding_guide_type": self.output_field,
        }

    def check_echo(self, size: int, unit: str) -> None:
        """Limit the echoed prompt, which every choice repeats."""
        if (total := size * self.num_samples) > _MAX_ECHOED[unit]:
            raise ApiError.invalid("echo", f"comes to {total} {unit} in all choices; the limit is {_MAX_ECHOED[unit]}")

    def choices_inputs(self, num_top: int | None, server_info: ServerInfo) -> dict[str, Any]:
        """`num_top` is the number of top logprobs, or None if the client wants no logprobs at all."""
        if self.best_of and self.best_of < self.n:
            raise ApiError.invalid("best_of", f"must be at least n, which is {self.n}")
        if self.num_samples > self.n and self.stream:
            raise ApiError.invalid("best_of", "cannot be above n in a stream, as the best are known only at the end")
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError.invalid("prompt_logprobs", "cannot go with stream, as a chunk has no place for them")
        return self.sampling_inputs(server_info) | {
            "num_return_sequences": self.num_samples,
            "return_token_scores": num_top is not None or self.num_samples > self.n or None,
            "return_prompt_scores": self.prompt_logprobs is not None or None,
            "num_top_tokens": max(num_top or 0, self.prompt_logprobs or 0) or None,
            "return_output_ids": self.return_token_ids or None,
            "return_token_ids": self.return_token_ids or None,
            **structured_output_inputs(self.output_spec()),
            **(self._beam_search_inputs() if self.use_beam_search else {}),
        }

    def _beam_search_inputs(self) -> dict[str, Any]:
        """The defaults are those of trtllm-serve and transformers. A width of 1 is greedy decoding."""
        for name in NO_SAMPLING_VALUES:
            if problem := why_not_with_beams(name, getattr(self, name)):
                raise ApiError.invalid(name, problem)
        return {
            "beam_width": self.best_of or self.n,
            "temperature": 0.0,
            "length_penalty": 1.0 if self.length_penalty is None else self.length_penalty,
            "early_stopping": self.early_stopping is True,
            "never_stop_early": self.early_stopping == "never" or None,
        }

    def response_header(self, id_prefix: str, kind: str, model: str) -> JsonObject:
        response_id = f"{id_prefix}-{self.request_id or uuid.uuid4().hex}"
        return {"id": response_id, "object": kind, "created": int(time.time()), "model": model}

    def shown_logprobs(self, output: OutputDelta) -> Logprobs:
        """A client that asks for token ids gets an entry for the end token too."""
        return output.logprobs if self.return_token_ids or self.return_tokens_as_token_ids else output_logprobs(output)

    def prompt_fields(self, output: OutputDelta) -> JsonObject:
        """What the client has asked to know about the prompt. Only a choice's first delta has any of it."""
        fields: JsonObject = {"prompt_token_ids": output.prompt_token_ids} if output.prompt_token_ids else {}
        if self.prompt_logprobs is not None:
            fields["prompt_logprobs"] = vllm_prompt_logprobs(output.prompt_logprobs, self.prompt_logprobs)
        return fields


def choice(output: OutputDelta, **contents: Any) -> JsonObject:
    return {"index": output.index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason} | contents


def _no_fields(output: OutputDelta) -> JsonObject:
    return {}


async def full_response(
    generation: Generation,
    body: ChoicesBody,
    header: JsonObject,
    format_choice: Callable[[OutputDelta], JsonObject],
    format_usage: Callable[[Generation], JsonObject],
    shared_fields: Callable[[OutputDelta], JsonObject] = _no_fields,
) -> JsonObject:
    """`shared_fields` gives the response's fields that are the same for every choice."""
    by_index = defaultdict(list)
    async for output in generation:
        by_index[output.index].append(output)
    outputs = [OutputDelta.joined(by_index[index]) for index in sorted(by_index)]
    if body.num_samples > body.n:
        prompts = (outputs[start : start + body.num_samples] for start in range(0, len(outputs), body.num_samples))
        outputs = [output for samples in prompts for output in _best_first(samples)[: body.n]]
    choices = LazyList(lambda index: format_choice(outputs[index]) | {"index": index}, range(len(outputs)))
    response = header | generation.provenance() | {"choices": choices, "usage": format_usage(generation)}
    return response | shared_fields(outputs[0]) | generation.receipt_field()


async def stream_chunks(
    generation: Generation,
    body: ChoicesBody,
    header: JsonObject,
    format_choice: Callable[[OutputDelta], Iterable[JsonObject]],
    format_usage: Callable[[Generation], JsonObject],
    shared_fields: Callable[[OutputDelta], JsonObject] = _no_fields,
) -> AsyncIterator[JsonObject | str]:
    """`shared_fields` gives the fields that are the same for every choice. Only the first chunk has them.

    A last chunk without choices has the usage and the receipt, if the client wants either.
    """
    options = body.stream_options or StreamOptions(include_usage=False)
    wants_usage, is_first = options.wants_usage, True
    header = header | {"system_fingerprint": generation.system_fingerprint}
    try:
        async for output in generation:
            usage = {"usage": format_usage(generation) if options.continuous_usage_stats else None}
            for delta in format_choice(output):
                chunk = header | {"choices": [delta]} | (usage if wants_usage else {})
                yield chunk | generation.provenance() | shared_fields(output) if is_first else chunk
                is_first = False
        if closing := ({"usage": format_usage(generation)} if wants_usage else {}) | generation.receipt_field():
            yield header | {"choices": []} | closing
    except ApiError as error:
        yield error.body()
    yield "[DONE]"


def _best_first(samples: list[OutputDelta]) -> list[OutputDelta]:
    return sorted(samples, key=lambda sample: mean_negative_logprob([entry.logprob for entry in sample.logprobs]))


def mean_negative_logprob(logprobs: Sequence[float | None]) -> float:
    """`best_of` keeps the samples for which this is lowest."""
    return -math.fsum(logprob or 0 for logprob in logprobs) / max(len(logprobs), 1)


def token_usage(generation: Generation) -> JsonObject:
    return {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": generation.output_tokens,
        "total_tokens": generation.input_tokens + generation.output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
