"""What `llm` has to say in one response, and the table of output tensors that it turns into."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadylm.core.request import Delivery
from steadylm.core.results import FinishReason, Score
from steadylm.core.wire import Codec
from steadylm.serving.history import PerfMetrics
from steadylm.serving.scores import scores_json
from steadylm.text.vocabulary import TextSpan, Vocabulary


class Update(NamedTuple):
    """What is new in one sample."""

    batch_index: int = 0
    sequence_index: int = 0
    token_ids: tuple[int, ...] = ()
    log_probs: tuple[float, ...] = ()
    cum_log_prob: float = 0.0
    text: TextSpan = TextSpan()
    finish_reason: FinishReason | None = None
    num_input_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    error_message: str = ""
    stop_reason: str = ""
    token_scores: tuple[Score, ...] | None = None
    prompt_scores: tuple[Score, ...] | None = None
    prompt_ending: tuple[int, ...] = ()
    perf: PerfMetrics | None = None


@dataclass(frozen=True)
class Reply:
    """With neither updates nor an error, it is a heartbeat."""

    delivery: Delivery
    num_rows: int
    with_log_probs: bool
    updates: tuple[Update, ...] = ()
    last: bool = False
    error: str = ""
    """Labelled with its status."""
    probing: bool = True
    """Whether `detokenizer` is to look for a cancel, which costs it a fifth of a response."""
    number: int = 0
    """For `backlog`."""


CODEC = Codec(Reply)


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    dims: tuple[int, ...]
    """Declared, without the batch axis. Strings are sent flat, as TensorRT-LLM's clients expect."""
    doc: str
    value: Callable[[Update], Any]
    wanted: Callable[[Reply], bool]
    spell: Callable[[Vocabulary, Any], str] = lambda vocabulary, text: text
    """From a value to its string, for those that need the vocabulary."""

    def array(self, reply: Reply, vocabulary: Vocabulary) -> NDArray[Any]:
        values = [self.value(update) for update in reply.updates]
        if self.dtype == "STRING":
            return strings([self.spell(vocabulary, value) for value in values])
        dtype = {"FP32": np.float32, "INT32": np.int32, "INT64": np.int64}[self.dtype]
        grid = (reply.num_rows if len(values) > 1 else 1, -1)
        if len(self.dims) == 1:
            return np.array(values, dtype).reshape(grid)
        array = padded(values, dtype, -1 if dtype is np.int32 else 0)
        return array.reshape(grid[0], len(values) // grid[0], array.shape[1])


def strings(values: Sequence[str]) -> NDArray[np.object_]:
    return np.array([value.encode() for value in values], dtype=object)


def padded(rows: Sequence[Sequence[float]], dtype: type, fill: int) -> NDArray[Any]:
    array: NDArray[Any] = np.full((len(rows), max(map(len, rows))), fill, dtype)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def _whole_prompt_scores(update: Update) -> tuple[Score, ...]:
    scores, has_drawn = update.prompt_scores or (), update.num_output_tokens or update.finish_reason == "stop"
    return scores if has_drawn and len(scores) == update.num_input_tokens else ()


def _perf_output(name: str, dtype: str, doc: str) -> Output:
    value = attrgetter(f"perf.{name}")
    return Output(name, dtype, (-1,), f"{doc} With `return_perf_metrics`.", value, lambda r: bool(r.updates[0].perf))


OUTPUTS = (
    Output(
        "finish_reason",
        "STRING",
        (-1,),
        "`stop`, `length`, `repetition`, `timeout` or `cancelled`; empty until a sample's last response.",
        lambda update: update.finish_reason or "",
        lambda reply: True,
    ),
    Output(
        "stop_reason",
        "STRING",
        (-1,),
        'As JSON, which of `stop_words` or `stop_token_ids` ended it, or null. `"operator"` goes with an'
        " operator's cancel. With `return_stop_reason`.",
        lambda update: update.stop_reason or "null",
        lambda reply: reply.delivery.return_stop_reason and any(update.finish_reason for update in reply.updates),
    ),
    Output(
        "error_message",
        "STRING",
        (-1,),
        "With `acknowledge`, a later failure comes here, with the `finish_reason` `error`, and not as an error.",
        lambda update: update.error_message,
        lambda reply: bool(reply.updates[0].error_message),
    ),
    Output(
        "output_ids",
        "INT32",
        (-1, -1),
        "The new tokens, padded with -1. With `return_output_ids`.",
        lambda update: update.token_ids,
        lambda reply: reply.delivery.return_output_ids,
    ),
    Output(
        "sequence_length",
        "INT32",
        (-1,),
        "How many of `output_ids` count. With `return_output_ids`.",
        lambda update: len(update.token_ids),
        lambda reply: reply.delivery.return_output_ids,
    ),
    Output(
        "output_log_probs",
        "FP32",
        (-1, -1),
        "The new tokens' log-probabilities, before bias, penalties and temperature. With `return_log_probs`.",
        lambda update: update.log_probs,
        lambda reply: reply.with_log_probs,
    ),
    Output(
        "cum_log_probs",
        "FP32",
        (-1,),
        "Their sum over the output so far. With `return_log_probs`.",
        lambda update: update.cum_log_prob,
        lambda reply: reply.with_log_probs,
    ),
    Output(
        "token_scores",
        "STRING",
        (-1,),
        "As JSON, for each new token and any end token: `id`, `bytes` in hex, `log_prob`, `special` if so, and `top`,"
        " a list of the same for the likeliest tokens. With `return_token_scores`.",
        lambda update: update.token_scores or (),
        lambda reply: any(update.token_scores is not None for update in reply.updates),
        scores_json,
    ),
    Output(
        "prompt_scores",
        "STRING",
        (-1,),
        "The same for the prompt, sent once. The first `log_prob` is null. It is whole, or else `[]` for a sample that"
        " was ended before its first token. With `return_prompt_scores`.",
        _whole_prompt_scores,
        lambda reply: any(update.prompt_scores is not None for update in reply.updates),
        scores_json,
    ),
    Output(
        "prompt_text",
        "STRING",
        (-1,),
        "In a sample's first response. With `prompt_text_tokens`.",
        lambda update: (update.prompt_ending, update.text.skip_special_tokens),
        lambda reply: any(update.prompt_ending for update in reply.updates),
        lambda vocabulary, ending: vocabulary.decode(*ending),
    ),
    Output(
        "batch_index",
        "INT32",
        (-1,),
        "The sample's batch row, if the request has several.",
        lambda update: update.batch_index,
        lambda reply: reply.num_rows > 1,
    ),
    Output(
        "sequence_index",
        "INT32",
        (-1,),
        "The sample's number, if `num_return_sequences` is above 1.",
        lambda update: update.sequence_index,
        lambda reply: reply.delivery.num_return_sequences > 1,
    ),
    Output(
        "num_input_tokens",
        "INT32",
        (-1,),
        "The prompt's length. With `return_num_input_tokens`.",
        lambda update: update.num_input_tokens,
        lambda reply: reply.delivery.return_num_input_tokens,
    ),
    Output(
        "num_cached_tokens",
        "INT32",
        (-1,),
        "How much of the prompt came from the prefix cache. With `return_num_input_tokens`.",
        lambda update: update.num_cached_tokens,
        lambda reply: reply.delivery.return_num_input_tokens,
    ),
    Output(
        "num_output_tokens",
        "INT32",
        (-1,),
        "Tokens generated for this response alone. With `return_num_output_tokens`.",
        lambda update: update.num_output_tokens,
        lambda reply: reply.delivery.return_num_output_tokens,
    ),
    _perf_output("kv_cache_alloc_new_blocks", "INT32", "The sample's blocks so far, less the reused ones."),
    _perf_output("kv_cache_reused_blocks", "INT32", "Those that came from the prefix cache."),
    _perf_output("kv_cache_alloc_total_blocks", "INT32", "The same as the new ones, as no block is ever copied."),
    _perf_output("arrival_time_ns", "INT64", "At `llm`, on the machine's monotonic clock."),
    _perf_output("first_scheduled_time_ns", "INT64", "When its first step began, or 0."),
    _perf_output("first_token_time_ns", "INT64", "When the step that made its first token ended, or 0."),
    _perf_output("last_token_time_ns", "INT64", "The same for its latest token."),
    _perf_output("acceptance_rate", "FP32", "The share of its draft tokens that were accepted."),
    _perf_output("total_accepted_draft_tokens", "INT32", "Their number."),
    _perf_output("total_draft_tokens", "INT32", "All that were checked."),
)


def output_arrays(reply: Reply, requested: Collection[str], vocabulary: Vocabulary) -> dict[str, NDArray[Any]]:
    """Only what was requested: Triton 2.51 frees any other output without holding the GIL."""
    outputs = (output for output in OUTPUTS if output.name in requested and output.wanted(reply))
    return {output.name: output.array(reply, vocabulary) for output in outputs}
