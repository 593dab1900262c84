"""The input tensors of a pooling model, and the messages with which a gateway calls one.

A pooling model has one of two tasks. For `embed`, each batch row is a text. For `score`, each row is a query with its
documents. The options are per row too.
"""

from dataclasses import dataclass

import msgspec

from steadylm.protocol.fields import Shape, tensor
from steadylm.protocol.request import DEFAULT_PRIORITY
from steadylm.protocol.session import Rows

MAX_INPUTS = 2048
"""The limit on the texts, or on the pairs of a query and a document, in one request. It is OpenAI's."""
TO_MODEL_LIMIT = -1
"""The `truncate_prompt_tokens` that stands for the model's own limit."""


@dataclass(frozen=True)
class EmbedInputs:
    """What to embed. Exactly one of `text_input` and `input_ids` is required."""

    text_input: str | None = tensor("STRING", None, "The text.")
    input_ids: tuple[int, ...] | None = tensor(
        "INT32", None, "The text as token ids, with its special tokens.", shape=Shape.LIST, low=-1, tokens=True
    )
    input_lengths: int | None = tensor("INT32", None, "The length of a right-padded `input_ids` row.", low=1)
    add_special_tokens: bool | None = tensor(
        "BOOL", None, "Add `[CLS]`, `[SEP]` and the like. Default: for `text_input`, not for `input_ids`."
    )
    dimensions: int | None = tensor("INT32", None, "Keep only the first N values of the embedding.", low=1)
    normalize: bool | None = tensor("BOOL", None, "Scale the embedding to length 1. Default: as the model says.")


@dataclass(frozen=True)
class ScoreInputs:
    """What to score. `query` and `documents` are required."""

    query: str | None = tensor("STRING", None, "The first text of each pair.")
    documents: tuple[str, ...] = tensor(
        "STRING", (), "The second text of each pair.", shape=Shape.LIST, max_items=MAX_INPUTS
    )
    max_tokens_per_query: int | None = tensor("INT32", None, "Cut the query to N tokens.", low=1)
    max_tokens_per_doc: int | None = tensor(
        "INT32", None, "Cut each document to N tokens, or to fewer if the pair would be too long.", low=1
    )
    use_activation: bool | None = tensor(
        "BOOL", None, "True gives the sigmoid of the logit, and false the logit. Default: as the model says."
    )


@dataclass(frozen=True)
class PoolingOptions:
    """The options of one batch row, for both tasks."""

    prompt_name: str | None = tensor(
        "STRING",
        None,
        "Put this one of the model's prompts in front of the text or the query. Empty means none. Default: the model's"
        " `default_prompt_name`.",
        max_bytes=256,
    )
    truncate_prompt_tokens: int | None = tensor(
        "INT32", None, "Cut a text or a pair to N tokens. -1 is the model's limit. Default: refuse it.", low=-1
    )
    truncation_side: str = tensor(
        "STRING", "", "The end from which tokens are cut. Default: the tokenizer's.", choices=("left", "right")
    )
    cache_salt: str = tensor("STRING", "", "Only requests with equal salts share cached prefixes.", max_bytes=1024)


@dataclass(frozen=True)
class SchedulingOptions:
    """These must be the same in every batch row."""

    priority: int = tensor("INT32", DEFAULT_PRIORITY, "1 is served first. 0 means the default.", low=0, high=100)
    time_limit_s: float | None = tensor("FP32", None, "Seconds after which the request fails.", above=0, high=1e6)
    ticket: str = tensor("STRING", "", "A unique name by which a `stop` request can end this one.", max_bytes=128)


# A gateway sends one of these three in the `batch` tensor, as msgpack. One tensor costs Triton less than several, and
# its rows need no padding.


class PoolRequest(msgspec.Struct, array_like=True, tag=True):
    """Answered with a `PoolResult`."""

    rows: Rows
    client_id: str
    trace_context: dict[str, str]
    user: str


class PoolStop(msgspec.Struct, array_like=True, tag=True):
    """The client of the request with this ticket has left."""

    ticket: str


class PoolTokenize(msgspec.Struct, array_like=True, tag=True):
    """For /tokenize, a text, which is answered with its token ids. For /detokenize, the reverse."""

    source: str | list[int]
    add_special_tokens: bool = True


PoolMessage = PoolRequest | PoolStop | PoolTokenize


class PoolResult(msgspec.Struct, array_like=True):
    values: bytes = b""
    """Little-endian float32: the embedding or the score of each input, in order."""
    num_tokens: int = 0
    """In all inputs together."""
    finish_reason: str = ""
    """`cancelled` or `timeout` if the request was ended early. It has no values then."""
    stop_reason: str = ""
    system_fingerprint: str = ""


def health_probe(task: str) -> PoolRequest:
    """The smallest request that takes a step of the engine."""
    texts = {"text_input": [b"Hi"]} if task == "embed" else {"query": [b"Hi"], "documents": [b"Hi"]}
    return PoolRequest([{**texts, "prompt_name": [b""], "priority": [1]}], "health_generate", {}, "")
