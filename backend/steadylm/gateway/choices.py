"""What completions and chat completions share: several choices, sent in one response or as a stream of chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import Generation, OutputDelta
from steadylm.gateway.json_io import LazyList
from steadylm.gateway.request_body import (
    JsonObject,
    SamplingBody,
    StreamOptions,
    bounded_like,
)
from steadylm.gateway.response_format import StructuredOutputFields, structured_output_inputs

_MAX_ECHOED = {"characters": 2**23, "tokens": 2**19}


class ChoicesBody(SamplingBody, StructuredOutputFields):
    n: int = bounded_like("num_return_sequences", 1)
    best_of: int | None = bounded_like("num_return_sequences")

    @property
    def num_samples(self) -> int:
        return self.best_of or self.n

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {
            "return_token_scores": "best_of" if self.num_samples > self.n else "logprobs",
            "guided_decoding_guide": self.output_field,
            "guided_decoding_guide_type": self.output_field,
        }

    def check_echo(self, size: int, unit: str) -> None:
        """Limit the echoed prompt, which every choice repeats."""
        if (total := size * self.num_samples) > _MAX_ECHOED[unit]:
            raise ApiError.invalid("echo", f"comes to {total} {unit} in all choices; the limit is {_MAX_ECHOED[unit]}")

    def choices_inputs(self, num_top: int | None) -> dict[str, Any]:
        """`num_top` is the number of top logprobs, or None if the client wants no logprobs at all."""
        if self.num_samples < self.n:
            raise ApiError.invalid("best_of", f"must be at least n, which is {self.n}")
        if self.num_samples > self.n and self.stream:
            raise ApiError.invalid("best_of", "cannot be above n in a stream, as the best are known only at the end")
        return self.sampling_inputs() | {
            "num_return_sequences": self.num_samples,
            "return_token_scores": num_top is not None or self.num_samples > self.n or None,
            "num_top_tokens": num_top,
            **structured_output_inputs(self.output_spec()),
        }


def response_header(id_prefix: str, kind: str, model: str) -> JsonObject:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def choice(output: OutputDelta, **contents: Any) -> JsonObject:
    return {"index": output.index, "finish_reason": output.finish_reason, "stop_reason": output.stop_reason} | contents


async def full_response(
    generation: Generation, body: ChoicesBody, header: JsonObject, format_choice: Callable[[OutputDelta], JsonObject]
) -> JsonObject:
    by_index = defaultdict(list)
    async for output in generation:
        by_index[output.index].append(output)
    outputs = [OutputDelta.joined(by_index[index]) for index in sorted(by_index)]
    if body.num_samples > body.n:
        prompts = (outputs[start : start + body.num_samples] for start in range(0, len(outputs), body.num_samples))
        outputs = [output for samples in prompts for output in sorted(samples, key=_mean_negative_logprob)[: body.n]]
    choices = LazyList(lambda index: format_choice(outputs[index]) | {"index": index}, range(len(outputs)))
    return header | {"choices": choices, "usage": _usage(generation)}


async def stream_chunks(
    generation: Generation,
    body: ChoicesBody,
    header: JsonObject,
    format_choice: Callable[[OutputDelta], Iterable[JsonObject]],
) -> AsyncIterator[JsonObject | str]:
    options = body.stream_options or StreamOptions(include_usage=False)
    try:
        async for output in generation:
            usage = {"usage": _usage(generation) if options.continuous_usage_stats else None}
            for delta in format_choice(output):
                yield header | {"choices": [delta]} | (usage if options.include_usage else {})
        if options.include_usage:
            yield header | {"choices": [], "usage": _usage(generation)}
    except ApiError as error:
        yield error.body()
    yield "[DONE]"


def _mean_negative_logprob(output: OutputDelta) -> float:
    return -sum(entry.logprob or 0 for entry in output.logprobs) / max(len(output.logprobs), 1)


def _usage(generation: Generation) -> JsonObject:
    return {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": generation.output_tokens,
        "total_tokens": generation.input_tokens + generation.output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
