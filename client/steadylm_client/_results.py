"""What a caller gets back, and how it is read from the output tensors."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from steadylm_client._errors import ClientError, Status

FinishReason: TypeAlias = Literal["stop", "length", "repetition", "timeout", "cancelled"]
Response: TypeAlias = Mapping[str, list[Any]]
"""Each output tensor, flat: /generate_stream keeps no shapes."""
Item_co = TypeVar("Item_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Usage:
    input_tokens: int
    cached_tokens: int
    """How many of the input tokens came from the prefix cache."""
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class Output:
    """One sample: all of it from `generate`, or its next piece from `stream`."""

    index: int
    text: str
    finish_reason: FinishReason | None
    """None until the sample's last piece."""
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...] | None
    """One for each generated token, with `return_log_probs`."""
    usage: Usage
    """Of this sample so far, earlier pieces included."""
    seed: int | None = field(default=None, compare=False)
    """Set if the request had `return_seed`. `==` ignores it, because equal greedy answers have different seeds."""
    system_fingerprint: str | None = field(default=None, compare=False)
    """Set if the request had `return_system_fingerprint`."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """The answer of `generate`. All but `outputs` and `usage` are those of the first sample."""

    outputs: tuple[Output, ...]

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason

    @property
    def seed(self) -> int | None:
        return self.outputs[0].seed

    @property
    def system_fingerprint(self) -> str | None:
        return self.outputs[0].system_fingerprint

    @property
    def usage(self) -> Usage:
        """The samples share their prompt, so it counts once."""
        first = self.outputs[0].usage
        total = sum(output.usage.output_tokens for output in self.outputs)
        return Usage(input_tokens=first.input_tokens, cached_tokens=first.cached_tokens, output_tokens=total)


@dataclass(frozen=True, kw_only=True)
class Embedding:
    values: Sequence[float]
    """An `array.array` of float32, which takes an eighth of the memory of a list."""
    input_tokens: int


@dataclass(frozen=True, kw_only=True)
class Score:
    index: int
    """The document's place in the list that was given."""
    value: float
    input_tokens: int
    """Of the query and the document together."""


class Reader(Protocol[Item_co]):
    """Reads one request's responses in order."""

    @property
    def complete(self) -> bool: ...

    def read(self, response: Response) -> Iterator[Item_co]: ...


class EmbeddingReader:
    complete = False

    def read(self, response: Response) -> Iterator[Embedding]:
        values, counts = _pooled(response, "embedding"), response["num_input_tokens"]
        size, self.complete = len(values) // len(counts), True
        for row, count in enumerate(counts):
            yield Embedding(values=values[row * size : (row + 1) * size], input_tokens=count)


class ScoreReader:
    complete = False

    def read(self, response: Response) -> Iterator[Score]:
        values, self.complete = _pooled(response, "score"), True
        for index, (value, count) in enumerate(zip(values, response["num_input_tokens"], strict=True)):
            yield Score(index=index, value=value, input_tokens=count)


def _pooled(response: Response, name: str) -> "array[float]":
    """Rounding to float32 makes JSON's numbers equal to gRPC's."""
    if name not in response:
        raise ClientError(Status.CANCELLED, "the request was cancelled before the server had its result")
    return array("f", response[name])


class OutputReader:
    def __init__(self) -> None:
        self._generated: Counter[int] = Counter()
        self._finished: set[int] = set()
        self._seed: int | None = None
        self._system_fingerprint: str | None = None

    @property
    def complete(self) -> bool:
        """Whether the responses so far make an answer in which every sample has ended."""
        return bool(self._finished) and self._finished == self._generated.keys()

    def read(self, response: Response) -> Iterator[Output]:
        if "used_seed" in response:  # the server sends these two only once for each sample
            self._seed = response["used_seed"][0]
        if "system_fingerprint" in response:
            self._system_fingerprint = response["system_fingerprint"][0]
        for row, text in enumerate(response.get("text_output", ())):
            index = response["sequence_index"][row] if "sequence_index" in response else 0
            num_new, finish_reason = response["num_output_tokens"][row], response["finish_reason"][row] or None
            self._generated[index] += num_new
            if finish_reason:
                self._finished.add(index)
            yield Output(
                index=index,
                text=text,
                finish_reason=finish_reason,
                token_ids=_unpadded(response, "output_ids", row, response["sequence_length"][row]),
                log_probs=_unpadded(response, "output_log_probs", row, num_new)
                if "output_log_probs" in response
                else None,
                usage=Usage(
                    input_tokens=response["num_input_tokens"][row],
                    cached_tokens=response["num_cached_tokens"][row],
                    output_tokens=self._generated[index],
                ),
                seed=self._seed,
                system_fingerprint=self._system_fingerprint,
            )


def _unpadded(response: Response, name: str, row: int, length: int) -> tuple[Any, ...]:
    start = row * len(response[name]) // len(response["text_output"])
    return tuple(response[name][start : start + length])
