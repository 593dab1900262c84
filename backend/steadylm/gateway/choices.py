"""What completions and chat completions share: several choices, in one object or in a stream of chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from steadylm.gateway.bodies import Object, ResponseFormat, SamplingBody, StreamOptions, guide_inputs, like
from steadylm.gateway.errors import ApiError
from steadylm.gateway.generation import Generation, Piece
from steadylm.gateway.wire import Deferred

_MAX_ECHOED = {"characters": 2**23, "tokens": 2**19}


class ChoicesBody(SamplingBody):
    n: int = like("num_return_sequences", 1)
    best_of: int | None = like("num_return_sequences")
    response_format: ResponseFormat | None = None

    @property
    def num_drawn(self) -> int:
        return self.best_of or self.n

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"return_token_scores": "best_of" if self.num_drawn > self.n else "logprobs"}

    def check_echo(self, size: int, unit: str) -> None:
        """Every choice repeats what is echoed."""
        if (total := size * self.num_drawn) > _MAX_ECHOED[unit]:
            raise ApiError.about("echo", f"comes to {total} {unit} in all choices; the limit is {_MAX_ECHOED[unit]}")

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
    by_index = defaultdict(list)
    async for piece in generation:
        by_index[piece.index].append(piece)
    pieces = [Piece.joined(by_index[index]) for index in sorted(by_index)]
    if body.num_drawn > body.n:
        prompts = (pieces[start : start + body.num_drawn] for start in range(0, len(pieces), body.num_drawn))
        pieces = [piece for drawn in prompts for piece in sorted(drawn, key=_surprise)[: body.n]]
    choices = Deferred(lambda index: shape(pieces[index]) | {"index": index}, range(len(pieces)))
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
    return -sum(score.log_prob or 0 for score in piece.scores) / max(len(piece.scores), 1)


def _usage(generation: Generation) -> Object:
    return {
        "prompt_tokens": generation.input_tokens,
        "completion_tokens": generation.output_tokens,
        "total_tokens": generation.input_tokens + generation.output_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
