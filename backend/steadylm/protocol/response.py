"""What the `llm` model sends back: a `Reply` for each response to a generation, and `ServerInfo` for `describe`."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steadylm.protocol.fingerprint import Fingerprint
from steadylm.protocol.outputs import NO_TOKEN, FinishReason, TokenLogprobs
from steadylm.protocol.request import ResponseOptions

CANCELLED_BY_OPERATOR = "operator"
"""The `stop_reason` of a request that an operator has cancelled."""


class TextSpan(NamedTuple):
    """Text that is not decoded yet: join the tokens' bytes and take `[start:end]`. No character is split."""

    token_ids: tuple[int, ...] = ()
    start: int = 0
    end: int = 0
    skip_special_tokens: bool = True


class PerfMetrics(NamedTuple):
    """One sequence's statistics, named after TensorRT-LLM's output tensors."""

    kv_cache_alloc_new_blocks: int
    kv_cache_reused_blocks: int
    arrival_time_ns: int
    first_scheduled_time_ns: int
    first_token_time_ns: int
    last_token_time_ns: int
    total_accepted_draft_tokens: int
    total_draft_tokens: int

    @property
    def kv_cache_alloc_total_blocks(self) -> int:
        return self.kv_cache_alloc_new_blocks

    @property
    def acceptance_rate(self) -> float:
        return self.total_accepted_draft_tokens / max(self.total_draft_tokens, 1)


class SequenceUpdate(NamedTuple):
    """What one sequence has generated since its previous response."""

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
    """As JSON, because it is either a stop string or a token id."""
    token_logprobs: tuple[TokenLogprobs, ...] | None = None
    prompt_logprobs: tuple[TokenLogprobs, ...] | None = None
    prompt_tail_ids: tuple[int, ...] = ()
    """The tokens to return as `prompt_text`."""
    perf: PerfMetrics | None = None
    num_reasoning_tokens: int = 0
    """In the whole output so far."""
    prompt_token_ids: tuple[int, ...] = ()
    end_token_id: int = NO_TOKEN
    pooled: bytes = b""
    """A pooling sequence's result, as float32."""
    used_seed: int | None = None
    system_fingerprint: str = ""
    """`used_seed` and `system_fingerprint` are only in a sequence's first update."""


@dataclass(frozen=True)
class Reply:
    """One response, before it becomes output tensors. A reply with neither updates nor an error is a heartbeat."""

    options: ResponseOptions
    num_rows: int
    with_log_probs: bool
    updates: tuple[SequenceUpdate, ...] = ()
    last: bool = False
    error: str = ""
    """From `RequestError.to_wire`."""
    check_cancel: bool = True
    """Whether `detokenizer` should ask Triton if the client has cancelled.

    Asking takes a fifth as long as sending a response.
    """
    number: int = 0
    """Counts the replies of all requests, so that `llm` can tell how far `detokenizer` is behind."""


@dataclass(frozen=True)
class ServerInfo:
    """What a server tells a gateway about itself, so that the gateway needs no model files and no settings.

    The field names are the JSON keys of the `description` output.
    """

    model_name: str
    max_seq_len: int
    max_prompt_bytes: int
    tool_format: str
    reasons: bool
    """Read this as `has_reasoning`. The JSON key keeps its name for gateways of other releases."""
    adapters: Sequence[str] = ()
    trouble: str = ""
    """Why the server cannot serve requests now. Empty if it is healthy."""
    session_version: int = 0
    """The `SESSION_VERSION` of the sessions that the server offers, or 0 if a gateway must call the ensemble."""
    max_sequences: int = 0
    """The limit on live sequences: the batch slots of all engines, and `max_queued_requests`."""
    max_queued_requests: int = 0
    output_format: str = ""
    """How the model writes tool calls and reasoning, as JSON. Older servers give only `tool_format` and `reasons`."""
    sampling_defaults: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """What `generation_config: auto` has taken from the checkpoint, by the name of the input tensor."""
    skip_special_tokens: bool = True
    """The server's default."""
    task: str = "generate"
    """What the model does: `generate`, `embed` or `score`."""
    triton_models: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names in Triton of this model's `tokenizer` and `ensemble`. A role that is absent is its own name."""
    has_siblings: bool = False
    """Whether the repository holds other steadylm models."""
    weights_version: str = ""
    """Names the weights on which a new request starts."""
    loads_adapters: bool = False
    """Whether adapters can come and go while the server runs. An unknown `model` then never means the base model."""
    why_no_images: str = "the model reads only text"
    """Empty if the server takes images. The default is for a server of an earlier release."""
    max_images: int = 0
    max_image_bytes: int = 0
    """These two are for one request, and are 0 if the server takes no images."""
    allowed_media_domains: Sequence[str] = ()
    ensemble_has_replay: bool = False
    """Whether the ensemble takes `replay_ids`, `template_time`, `return_seed` and `return_system_fingerprint`. A
    session always does."""
    system_fingerprint: str = ""
    """The fingerprint that a new request gets without an adapter. Empty for a server of an earlier release."""
    fingerprint_parts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adapter_digests: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Maps each adapter's name to the part that it adds to the fingerprint."""
    replaced_fingerprints: Sequence[Mapping[str, str]] = ()
    """The parts of the last few fingerprints that responses have carried, and that updates have since replaced."""
    why_not_reproducible: str = ""
    """Why the same request may get other bits even under the same fingerprint. Empty if it cannot."""

    @property
    def has_reasoning(self) -> bool:
        """Whether an answer may begin with reasoning in `<think>` tags."""
        return self.reasons

    def fingerprint(self, adapter: str = "") -> Fingerprint | None:
        """Returns a new request's fingerprint, or None for an unknown adapter or a server of an earlier release."""
        if not self.fingerprint_parts or (adapter and adapter not in self.adapter_digests):
            return None
        base = Fingerprint(self.fingerprint_parts)
        return base.with_adapter(self.adapter_digests[adapter]) if adapter else base

    def find_fingerprint(self, digest: str, adapter: str = "") -> Fingerprint | None:
        """The parts of a response's `system_fingerprint`. After None, a newer `ServerInfo` may have them."""
        known = (self.fingerprint(adapter), *map(Fingerprint, self.replaced_fingerprints))
        return next((each for each in known if each and each.digest == digest), None)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "ServerInfo":
        """Unknown keys are ignored, because the server may be newer than the gateway."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in names})
