"""The batched messages with which a gateway generates, as msgpack in the `batch` tensor of `tokenizer` and `llm`.

A Triton request or response costs about a millisecond of CPU, however small it is. So a gateway does not call the
ensemble for each request. It holds a session, which is one long-lived request to `llm`:

    gateway ── TokenizeBatch ──► tokenizer    answered with a TokenizedBatch
    gateway ── SessionInputs ──► llm          the first one opens the session, and later ones get no response
    gateway ◄─ SessionOutputs ── llm          a response to the opening request, once for each engine step

A gateway has one `SessionInputs` in flight at a time, so a stop cannot overtake its request.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import InputRow
from steadylm.protocol.images import image_tensor_bytes
from steadylm.protocol.outputs import NO_TOKEN

BATCH_TENSOR = "batch"
SESSION_VERSION = 4
"""Raise this with any change to these messages, and with any new input, which an older `llm` would pass over.

A gateway of another version calls the ensemble instead.
"""
NO_SESSION = ""
"""The id for inputs that have only stops, of a session that is with an `llm` process which Triton has replaced."""
MAX_UNACKNOWLEDGED = 2048
"""With this many deltas on their way to a gateway, `llm` holds back all but each sequence's first and last."""

Rows = list[dict[str, list[Any]]]
"""A request's batch rows, each as `InputRow` describes."""
Message = TypeVar("Message")


class TokenizeBatch(msgspec.Struct, array_like=True):
    prompts: list[msgspec.Raw]
    """For each request, the encoded `Rows` of its `PromptInputs`."""


class TokenizedPrompt(msgspec.Struct, array_like=True):
    rows: bytes = b""
    """The encoded `Rows` of the `TokenizedInputs`. The gateway passes them on to `llm` without decoding them."""
    error: str = ""
    """From `RequestError.to_wire`."""


class TokenizedBatch(msgspec.Struct, array_like=True):
    prompts: list[TokenizedPrompt]


class Submission(msgspec.Struct, array_like=True):
    tokenized: bytes
    """`TokenizedPrompt.rows`."""
    rows: Rows
    """The inputs that are not the tokenizer's."""
    client_id: str
    trace_context: dict[str, str]
    user: str
    ticket: str = ""
    """The session that sends the request chooses this."""


class SessionInputs(msgspec.Struct, array_like=True):
    session_id: str
    opens: bool
    closes: bool
    stops: list[str]
    """The tickets of requests to abort."""
    submissions: list[Submission]
    num_received: int
    """How many deltas the gateway has read since the session opened."""


class SequenceDelta(msgspec.Struct, array_like=True, gc=False):
    """What one sequence has generated since its previous delta. The fields mean what the output tensors do."""

    ticket: str
    batch_index: int
    sequence_index: int
    text: str
    finish_reason: str
    stop_reason: str
    num_input_tokens: int
    num_cached_tokens: int
    num_output_tokens: int
    output_ids: tuple[int, ...]
    token_scores: str
    prompt_scores: str
    prompt_text: str
    num_reasoning_tokens: int = 0
    prompt_token_ids: tuple[int, ...] = ()
    end_token_id: int = NO_TOKEN
    used_seed: int | None = None
    system_fingerprint: str = ""
    """`used_seed` and `system_fingerprint` are only in a sample's first delta. A session always gets them."""


class SessionOutputs(msgspec.Struct, array_like=True):
    deltas: list[SequenceDelta]
    ended: dict[str, str]
    """The requests that end after these deltas, by ticket. Each has its error from `RequestError.to_wire`, or ""."""


encode = msgspec.msgpack.encode


def decode(data: bytes | msgspec.Raw, kind: type[Message]) -> Message:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.DecodeError:
        raise RequestError.invalid(BATCH_TENSOR, "must come from steadylm's gateway; call ensemble instead") from None


class TokenizerLane(NamedTuple):
    """Requests that take similar times to tokenize. Each lane is a queue, so none waits behind a much longer one."""

    name: str
    max_queued: int
    max_wait_s: float = math.inf


SHORT_PROMPTS = TokenizerLane("short prompts", 8192)
MEDIUM_PROMPTS = TokenizerLane("long prompts", 2048)
LONG_PROMPTS = TokenizerLane("very long prompts", 128)
IMAGE_PROMPTS = TokenizerLane("requests with images", 2048)
OWN_TEMPLATES = TokenizerLane("requests with a chat_template", 128, max_wait_s=30)
TOKENIZER_LANES = (SHORT_PROMPTS, MEDIUM_PROMPTS, LONG_PROMPTS, IMAGE_PROMPTS, OWN_TEMPLATES)
"""From the quickest to the slowest."""


def tokenizer_lane(rows: Sequence[InputRow], size_bytes: int) -> TokenizerLane:
    if any(any(row.get("chat_template", ())) for row in rows):  # a client's own template can be slow at any size
        return OWN_TEMPLATES
    if image_tensor_bytes(rows):
        return IMAGE_PROMPTS
    if size_bytes <= 4 * 1024:
        return SHORT_PROMPTS
    return MEDIUM_PROMPTS if size_bytes <= 64 * 1024 else LONG_PROMPTS
