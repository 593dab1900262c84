"""The table of output tensors, and how they, or a session's deltas, are built from a `Reply`.

The config.pbtxt files and docs/reference.md derive from this table. After a change here, run `scripts/generate`.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadylm.protocol.fields import pad_rows, string_array
from steadylm.protocol.grammar import SCHEMA_MISMATCH
from steadylm.protocol.logprobs import encode_logprobs
from steadylm.protocol.outputs import NO_TOKEN, TokenLogprobs
from steadylm.protocol.response import Reply, SequenceUpdate
from steadylm.protocol.session import SequenceDelta
from steadylm.system.ipc import Codec
from steadylm.text.vocabulary import Vocabulary

REPLY_CODEC = Codec(Reply)


@dataclass(frozen=True)
class OutputTensor:
    name: str
    dtype: str
    dims: tuple[int, ...]
    """As config.pbtxt declares them. String tensors are sent with no batch axis, as TensorRT-LLM's clients expect."""
    doc: str
    value: Callable[[SequenceUpdate], Any]
    is_present: Callable[[Reply], bool]
    to_string: Callable[[Vocabulary, Any], str] = lambda vocabulary, text: text
    """For string tensors whose value needs the vocabulary to become text."""

    def array(self, reply: Reply, vocabulary: Vocabulary) -> NDArray[Any]:
        values = [self.value(update) for update in reply.updates]
        if self.dtype == "STRING":
            return string_array([self.to_string(vocabulary, value) for value in values])
        dtype = {"FP32": np.float32, "INT32": np.int32, "INT64": np.int64, "UINT64": np.uint64}[self.dtype]
        # A reply that is streamed or split has the updates of only one row.
        num_rows = 1 if reply.updates[0].batch_index == reply.updates[-1].batch_index else reply.num_rows
        if len(self.dims) == 1:
            return np.array(values, dtype).reshape(num_rows, -1)
        array = pad_rows(values, dtype, -1 if dtype is np.int32 else 0)
        return array.reshape(num_rows, len(values) // num_rows, array.shape[1])


def _logprobs_json(vocabulary: Vocabulary, logprobs: tuple[TokenLogprobs, ...]) -> str:
    return encode_logprobs(logprobs, vocabulary.token_bytes, vocabulary.special_ids)


def _complete_prompt_logprobs(update: SequenceUpdate) -> tuple[TokenLogprobs, ...]:
    """All of the prompt's logprobs, or none if the sequence ended before its prefill did."""
    logprobs = update.prompt_logprobs or ()
    has_sampled = update.num_output_tokens or update.finish_reason == "stop"
    return logprobs if has_sampled and len(logprobs) == update.num_input_tokens else ()


def _perf_output(name: str, dtype: str, doc: str) -> OutputTensor:
    doc += " With `return_perf_metrics`."
    return OutputTensor(name, dtype, (-1,), doc, attrgetter(f"perf.{name}"), lambda reply: bool(reply.updates[0].perf))


def _has_stop_reason(reply: Reply) -> bool:
    if reply.options.return_stop_reason:
        return any(update.finish_reason for update in reply.updates)
    return any(update.stop_reason.startswith(f'"{SCHEMA_MISMATCH}: ') for update in reply.updates)


OUTPUT_TENSORS = (
    OutputTensor(
        "finish_reason",
        "STRING",
        (-1,),
        "`stop`, `length`, `repetition`, `timeout` or `cancelled`; empty until a sample's last response.",
        lambda update: update.finish_reason or "",
        lambda reply: True,
    ),
    OutputTensor(
        "stop_reason",
        "STRING",
        (-1,),
        'As JSON, which of `stop_words` or `stop_token_ids` ended it, or null. `"operator"` goes with an'
        " operator's cancel. With `return_stop_reason`, and for any [schema mismatch](json-schemas.md#mismatches).",
        lambda update: update.stop_reason or "null",
        _has_stop_reason,
    ),
    OutputTensor(
        "error_message",
        "STRING",
        (-1,),
        "With `acknowledge`, a later failure comes here, with the `finish_reason` `error`, and not as an error.",
        lambda update: update.error_message,
        lambda reply: bool(reply.updates[0].error_message),
    ),
    OutputTensor(
        "output_ids",
        "INT32",
        (-1, -1),
        "The new tokens, padded with -1. With `return_output_ids`.",
        lambda update: update.token_ids,
        lambda reply: reply.options.return_output_ids,
    ),
    OutputTensor(
        "sequence_length",
        "INT32",
        (-1,),
        "The length of `output_ids` without the padding. With `return_output_ids`.",
        lambda update: len(update.token_ids),
        lambda reply: reply.options.return_output_ids,
    ),
    OutputTensor(
        "prompt_token_ids",
        "INT32",
        (-1, -1),
        "The prompt's tokens, padded with -1, in a sample's first response. With `return_token_ids`.",
        lambda update: update.prompt_token_ids,
        lambda reply: any(update.prompt_token_ids for update in reply.updates),
    ),
    OutputTensor(
        "end_token_id",
        "INT32",
        (-1,),
        "The end token that was sampled, or -1. It is left out if no sample has one. With `return_token_ids`.",
        lambda update: update.end_token_id,
        lambda reply: any(update.end_token_id != NO_TOKEN for update in reply.updates),
    ),
    OutputTensor(
        "output_log_probs",
        "FP32",
        (-1, -1),
        "The new tokens' logprobs, before bias, penalties and temperature. With `return_log_probs`.",
        lambda update: update.log_probs,
        lambda reply: reply.with_log_probs,
    ),
    OutputTensor(
        "cum_log_probs",
        "FP32",
        (-1,),
        "The sum of the logprobs of the whole output so far. With `return_log_probs`.",
        lambda update: update.cum_log_prob,
        lambda reply: reply.with_log_probs,
    ),
    OutputTensor(
        "token_scores",
        "STRING",
        (-1,),
        "As JSON, for each new token and any end token: `id`, `bytes` in hex, `log_prob`, `special` if so, and `top`,"
        " a list of the same for the likeliest tokens. With `return_token_scores`.",
        lambda update: update.token_logprobs or (),
        lambda reply: any(update.token_logprobs is not None for update in reply.updates),
        _logprobs_json,
    ),
    OutputTensor(
        "prompt_scores",
        "STRING",
        (-1,),
        "Like `token_scores`, for the prompt, sent once. The first `log_prob` is null. It is `[]` for a sample that"
        " was ended before its first token. With `return_prompt_scores`.",
        _complete_prompt_logprobs,
        lambda reply: any(update.prompt_logprobs is not None for update in reply.updates),
        _logprobs_json,
    ),
    OutputTensor(
        "prompt_text",
        "STRING",
        (-1,),
        "The end of the prompt, in a sample's first response. With `prompt_text_tokens`.",
        lambda update: (update.prompt_tail_ids, update.text.skip_special_tokens),
        lambda reply: any(update.prompt_tail_ids for update in reply.updates),
        lambda vocabulary, arguments: vocabulary.decode(*arguments),
    ),
    OutputTensor(
        "used_seed",
        "UINT64",
        (-1,),
        "The request's `seed`, or the one that the server drew, in a sample's first response. With `return_seed`.",
        lambda update: update.used_seed,
        lambda reply: reply.options.return_seed and reply.updates[0].used_seed is not None,
    ),
    OutputTensor(
        "system_fingerprint",
        "STRING",
        (-1,),
        "A digest of the weights, adapter and settings that served the sample, in its first response. With"
        " `return_system_fingerprint`.",
        lambda update: update.system_fingerprint,
        lambda reply: reply.options.return_system_fingerprint and bool(reply.updates[0].system_fingerprint),
    ),
    OutputTensor(
        "batch_index",
        "INT32",
        (-1,),
        "The sample's batch row, if the request has several.",
        lambda update: update.batch_index,
        lambda reply: reply.num_rows > 1,
    ),
    OutputTensor(
        "sequence_index",
        "INT32",
        (-1,),
        "The sample's number or the beam's rank, if a batch row has several.",
        lambda update: update.sequence_index,
        lambda reply: reply.options.num_return_sequences > 1,
    ),
    OutputTensor(
        "num_input_tokens",
        "INT32",
        (-1,),
        "The prompt's length. With `return_num_input_tokens`.",
        lambda update: update.num_input_tokens,
        lambda reply: reply.options.return_num_input_tokens,
    ),
    OutputTensor(
        "num_cached_tokens",
        "INT32",
        (-1,),
        "How much of the prompt came from the prefix cache. With `return_num_input_tokens`.",
        lambda update: update.num_cached_tokens,
        lambda reply: reply.options.return_num_input_tokens,
    ),
    OutputTensor(
        "num_output_tokens",
        "INT32",
        (-1,),
        "Tokens generated for this response alone. With `return_num_output_tokens`.",
        lambda update: update.num_output_tokens,
        lambda reply: reply.options.return_num_output_tokens,
    ),
    OutputTensor(
        "num_reasoning_tokens",
        "INT32",
        (-1,),
        "The sample's tokens so far that are between the model's reasoning markers. It is left out while there are"
        " none. With `return_num_output_tokens` and `prompt_text_tokens`.",
        lambda update: update.num_reasoning_tokens,
        lambda reply: (
            reply.options.return_num_output_tokens and any(update.num_reasoning_tokens for update in reply.updates)
        ),
    ),
    _perf_output("kv_cache_alloc_new_blocks", "INT32", "The sample's KV blocks so far, without the reused ones."),
    _perf_output("kv_cache_reused_blocks", "INT32", "The KV blocks that came from the prefix cache."),
    _perf_output("kv_cache_alloc_total_blocks", "INT32", "Equal to the new blocks."),
    _perf_output("arrival_time_ns", "INT64", "When `llm` received the request, on the machine's monotonic clock."),
    _perf_output("first_scheduled_time_ns", "INT64", "When the sample's first step began, or 0."),
    _perf_output("first_token_time_ns", "INT64", "When the step that made its first token ended, or 0."),
    _perf_output("last_token_time_ns", "INT64", "When the step that made its latest token ended, or 0."),
    _perf_output("acceptance_rate", "FP32", "The fraction of the draft tokens that were accepted."),
    _perf_output("total_accepted_draft_tokens", "INT32", "The number of draft tokens accepted."),
    _perf_output("total_draft_tokens", "INT32", "The number of draft tokens verified."),
)


def output_arrays(reply: Reply, requested: Collection[str], vocabulary: Vocabulary) -> dict[str, NDArray[Any]]:
    """Build the requested outputs only. Sending any other is unsafe: see `triton_workarounds.py`."""
    outputs = (output for output in OUTPUT_TENSORS if output.name in requested and output.is_present(reply))
    return {output.name: output.array(reply, vocabulary) for output in outputs}


def split_reply(reply: Reply) -> list[Reply]:
    """The responses that TensorRT-LLM's clients expect: one for each sample, or for all the beams of a batch row."""
    if reply.options.beam_width > 1:
        rows = itertools.groupby(reply.updates, attrgetter("batch_index"))
        return [replace(reply, updates=tuple(beams)) for _, beams in rows]
    return [replace(reply, updates=(each,)) for each in reply.updates]


def sequence_delta(ticket: str, update: SequenceUpdate, vocabulary: Vocabulary) -> SequenceDelta:
    """What a gateway's session gets in place of the tensors."""
    token_scores = prompt_scores = prompt_text = ""
    if update.token_logprobs is not None:
        token_scores = _logprobs_json(vocabulary, update.token_logprobs)
    if update.prompt_logprobs is not None:
        prompt_scores = _logprobs_json(vocabulary, _complete_prompt_logprobs(update))
    if update.prompt_tail_ids:
        prompt_text = vocabulary.decode(update.prompt_tail_ids, update.text.skip_special_tokens)
    return SequenceDelta(
        ticket=ticket,
        batch_index=update.batch_index,
        sequence_index=update.sequence_index,
        text=vocabulary.decode_span(update.text),
        finish_reason=update.finish_reason or "",
        stop_reason=update.stop_reason,
        num_input_tokens=update.num_input_tokens,
        num_cached_tokens=update.num_cached_tokens,
        num_output_tokens=update.num_output_tokens,
        output_ids=update.token_ids,
        token_scores=token_scores,
        prompt_scores=prompt_scores,
        prompt_text=prompt_text,
        num_reasoning_tokens=update.num_reasoning_tokens,
        prompt_token_ids=update.prompt_token_ids,
        end_token_id=update.end_token_id,
        used_seed=update.used_seed,
        system_fingerprint=update.system_fingerprint,
    )
