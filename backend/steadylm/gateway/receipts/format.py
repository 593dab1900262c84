"""The receipt, which users store. Every later release must read version 1, so a field here never changes its meaning.

A receipt has to survive tools that parse and rewrite JSON. Those round large integers, reformat floats and sort keys.
So seeds are decimal strings, and logprobs are base64. Messages and tools are strings of JSON, to keep their key order.
"""

import base64
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, ConfigDict, Field, model_validator

from steadylm.gateway.request_body import Count, FailFastDict, FailFastList, RequestPart, TokenId, bounded_like
from steadylm.protocol.request import MAX_BIAS, MAX_ROWS, MAX_SAMPLES
from steadylm.system.errors import short_repr

RECEIPT_OBJECT, RECEIPT_VERSION = "steadylm.receipt", 1
MAX_RECEIPT_BYTES = 48 * 2**20
"""The limit on a receipt as compact JSON. It fits the longest prompt, images and output of the default settings."""
MAX_RECEIPT_SAMPLES = 1024

_ShortText = Annotated[str, Field(max_length=1024)]


class _Record(RequestPart):
    """A part of a receipt. An unknown key is refused, because a reader would assume that it has been verified."""

    model_config = ConfigDict(extra="forbid")


class Inputs(_Record):
    """The input tensors that affect the answer, and that all of a request's prompts share."""

    adapter: str | None = None

    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: str | None = None
    template_time: str | None = None
    truncate_prompt_tokens: Count | None = None

    temperature: float | None = bounded_like("temperature")
    top_k: int | None = bounded_like("top_k")
    top_p: float | None = bounded_like("top_p")
    min_p: float | None = bounded_like("min_p")
    repetition_penalty: float | None = bounded_like("repetition_penalty")
    presence_penalty: float | None = bounded_like("presence_penalty")
    frequency_penalty: float | None = bounded_like("frequency_penalty")
    logit_bias_ids: FailFastList[TokenId] = []
    logit_bias_values: FailFastList[Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = []
    allowed_token_ids: FailFastList[TokenId] = []
    bad_words: FailFastList[str] = []
    guided_decoding_guide_type: (
        Literal["json", "json_schema", "regex", "ebnf_grammar", "choice", "structural_tag"] | None
    ) = None
    guided_decoding_guide: str | None = None
    """In a chat, the two `guided_decoding` fields hold only the `response_format`. `Chat` describes the tools."""

    min_tokens: int | None = bounded_like("min_tokens")
    ignore_eos: bool | None = None
    detect_loops: bool | None = None
    stop_words: FailFastList[str] = []
    stop_token_ids: FailFastList[TokenId] = []
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class Chat(_Record):
    """A chat's tools and their options. The prompt's tools, the grammar and the output's parser derive from them."""

    functions: str | None = None
    """A JSON list of objects with a `name`, and optionally `description`, `parameters` and `strict`."""
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_function: str | None = None
    parallel_tool_calls: bool = True
    thinking_token_budget: TokenId | None = None


def encode_logprob_bits(logprobs: Sequence[float]) -> str:
    return base64.b64encode(np.array(logprobs, "<f4").tobytes()).decode()


def prompt_digest(token_ids: Sequence[int]) -> str:
    return hashlib.sha256(np.array(token_ids, "<i4").tobytes()).hexdigest()


class Sample(_Record):
    token_ids: FailFastList[TokenId]
    """Every sampled token, including any end token."""
    logprobs: str
    """The base64 of a little-endian float32 for each token. NaN stands for a logprob that is not finite."""
    text: str
    """The output's text, before it is parsed into content, reasoning and tool calls."""
    finish_reason: Literal["stop", "length", "repetition", "timeout"]
    stop_reason: str | TokenId | None = None

    @property
    def logprob_values(self) -> NDArray[np.float32]:
        return np.frombuffer(base64.b64decode(self.logprobs, validate=True), "<f4")

    @model_validator(mode="after")
    def _has_a_logprob_for_each_token(self) -> Self:
        try:
            count = len(self.logprob_values)
        except ValueError:
            raise ValueError("has logprobs that are not the base64 of float32 values") from None
        if count != len(self.token_ids):
            raise ValueError(f"has {len(self.token_ids)} token_ids, but {count} logprobs")
        if not count and (self.text or self.finish_reason != "timeout"):
            raise ValueError("has no token_ids, so its text must be empty and its finish_reason timeout")
        return self


def _check_seed(seed: str) -> str:
    if int(seed) >= 2**64:
        raise ValueError("must be below 2**64")
    return seed


class Prompt(_Record):
    """One of a request's prompts, with its samples."""

    text_input: str | None = None
    messages: str | None = None
    input_ids: FailFastList[TokenId] = []
    images: FailFastList[str] = []
    """The files as base64, even if the request gave URLs. Verifying a receipt fetches nothing."""
    num_tokens: Count
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    """The digest of the tokens that the model read, each as a little-endian int32."""
    seed: Annotated[str, Field(pattern="^[0-9]{1,20}$"), AfterValidator(_check_seed)]
    max_tokens: Count | None = None
    """The limit that applied. It is below the request's if the server's context was full before that."""
    samples: FailFastList[Sample] = Field(min_length=1, max_length=MAX_SAMPLES)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.text_input is not None) + (self.messages is not None) + bool(self.input_ids) != 1:
            raise ValueError("must have exactly one of text_input, messages and input_ids")
        return self


class Receipt(_Record):
    object: Literal["steadylm.receipt"]
    version: Literal[1]
    model: _ShortText
    """The name that the model was served under. It is only a label: the fingerprint identifies the model."""
    system_fingerprint: _ShortText
    fingerprint_parts: FailFastDict[_ShortText, _ShortText] = Field({}, max_length=256)
    """Empty if the gateway could not learn them, as may happen while replicas are being replaced."""
    inputs: Inputs
    chat: Chat | None = None
    """None for a completion."""
    echo: bool = False
    """Whether the response's text begins with the prompt or, in a chat, with the assistant's last message."""
    prompts: FailFastList[Prompt] = Field(min_length=1, max_length=MAX_ROWS)

    @model_validator(mode="before")
    @classmethod
    def _has_a_known_version(cls, given: Any) -> Any:
        """This comes first, because another version's fields would each be refused as unknown."""
        version = given.get("version", RECEIPT_VERSION) if isinstance(given, dict) else RECEIPT_VERSION
        if isinstance(version, bool) or version != RECEIPT_VERSION:  # in Python, True equals 1
            advice = "; upgrade it" if isinstance(version, int) and version > RECEIPT_VERSION else ""
            raise ValueError(
                f"has the version {short_repr(version)}, and this steadylm reads version {RECEIPT_VERSION}{advice}"
            )
        return given

    @model_validator(mode="after")
    def _has_few_enough_samples(self) -> Self:
        if (count := sum(len(prompt.samples) for prompt in self.prompts)) > MAX_RECEIPT_SAMPLES:
            raise ValueError(f"has {count} samples; the limit is {MAX_RECEIPT_SAMPLES}")
        return self
