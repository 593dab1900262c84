"""What completions and chat completions share: several choices, in one object or in a stream of chunks."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from steadylm.gateway.bodies import Object, ResponseFormat, SamplingBody, StreamOptions, guide_inputs, like
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import Generation, Piece


class ChoicesBody(SamplingBody):
    n: int = like("num_return_sequences", 1)
    best_of: int | None = like("num_return_sequences")
    response_format: ResponseFormat | None = None

    @property
    def num_drawn(self) -> int:
        return self.best_of or self.n

    def choices_inputs(self, num_top: int | None) -> dict[str, Any]:
        """`num_top` is None if the client wants no log-probabilities."""
        if self.num_drawn < self.n:
            raise ApiError.about("best_of", f"must be at least n, which is {self.n}")
        if self.num_drawn > self.n and self.stream:
            raise ApiError.about("best_of", "cannot be above n in a stream, as the best are known only at the end")
        return self.sampling_inputs() | {
            "num_return_sequences": self.num_drawn,
            "return_token_scores": num_top is not None or self.num_drawn > self.n or None,
            "num_top_tokens": num_top,
            **guide_inputs(self.response_format.guide("response_format") if self.response_format else None),
        }


def envelope(id_prefix: str, kind: str, model: str) -> Object:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def choice(piece: Piece, **contents: Any) -> Object:
    return {"index": piece.index, "finish_reason": piece.finish_reason, "stop_reason": piece.stop_reason} | contents


async def whole(generation: Generation, body: ChoicesBody, head: Object, shape: Callable[[Piece], Object]) -> Object:
    pieces = [piece async for piece in generation]
    if body.num_drawn > body.n:
        prompts = (pieces[start : start + body.num_drawn] for start in range(0, len(pieces), body.num_drawn))
        pieces = [piece for drawn in prompts for piece in sorted(drawn, key=_surprise)[: body.n]]
    choices = [shape(piece) | {"index": index} for index, piece in enumerate(pieces)]
    return head | {"choices": choices, "usage": _usage(generation)}


async def chunks(
    generation: Generation, body: ChoicesBody, head: Object, shape: Callable[[Piece], Iterable[Object]]
) -> AsyncIterator[Object | str]:
    options = body.stream_options or StreamOptions(include_usage=False)
    try:
        async for piece in generation:
            usage = {"usage": _usage(generation) if options.continuous_usage_stats else None}
            for delta in shape(piece):
                yield head | {"choices": [delta]} | (usage if options.include_usage else {})
        if options.include_usage:
            yield head | {"choices": [], "usage": _usage(generation)}
    except ApiError as error:
        yield error.body()
    yield "[DONE]"


def _surprise(piece: Piece) -> float:
    return -float(sum(score["log_prob"] for score in piece.scores)) / max(len(piece.scores), 1)


def _usage(generation: Generation) -> Object:
    return {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": generation.output_tokens,
        "total_tokens": generation.input_tokens + generation.output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
