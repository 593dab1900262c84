"""Every input tensor, declared once, and the `SequenceRequest` that the engine receives.

Input validation, the config.pbtxt files and docs/reference.md all derive from these declarations. After a change here,
run `scripts/generate`.
"""

import secrets
from dataclasses import dataclass

from steadylm.config.settings import MAX_LORA_NAME_LENGTH
from steadylm.protocol.beam_search import MAX_BEAM_WIDTH, MAX_LENGTH_PENALTY, BeamSearchParams, BeamStep
from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import Shape, tensor
from steadylm.protocol.grammar import Grammar
from steadylm.protocol.images import ImageInput
from steadylm.protocol.pooling import PoolingParams

MAX_ROWS = 64
"""The limit on batch rows in one request."""
MAX_TENSOR_ITEMS = 2**22
DEFAULT_PRIORITY = 50
MAX_BIASES = 16384
MAX_BIAS = 1e9
MAX_ALLOWED_TOKENS = 65536
MAX_WORD_TOKENS = 8192
MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 128
MAX_GUIDE_BYTES = 256 * 2**10
TRACE_HEADERS = ("traceparent", "tracestate")
MAX_TRACE_HEADER_BYTES = 512
MAX_CLIENT_ID_LENGTH = 128
USER_PARAMETER, MAX_USER_BYTES = "user", 128
"""The request parameter that names the user for fair sharing. A parameter needs no declaration in config.pbtxt."""
STALLED_READER_S = 5
"""A client that leaves responses unread for this long counts toward `stalled_readers`."""

TokenSequences = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class PromptInputs:
    """The inputs of `tokenizer`. Exactly one of `text_input`, `messages` and `input_ids` is required."""

    text_input: str | None = tensor("STRING", None, "The prompt as text.")
    messages: str | None = tensor(
        "STRING", None, "The prompt as a JSON list of `{role, content}`, for the model's chat template."
    )
    input_ids: tuple[int, ...] | None = tensor(
        "INT32", None, "The prompt as token ids. -1 may pad it.", shape=Shape.LIST, low=-1, tokens=True
    )
    input_lengths: int | None = tensor("INT32", None, "The length of a right-padded `input_ids` row.", low=1)
    images: tuple[bytes, ...] = tensor(
        "STRING",
        (),
        "The prompt's [images](images.md#tritons-clients), each a file, its base64, or a `data:` URL.",
        shape=Shape.LIST,
        files=True,
    )
    add_special_tokens: bool | None = tensor(
        "BOOL", None, "Let the tokenizer add BOS and the like. Default: for `text_input`, not for `messages`."
    )
    add_generation_prompt: bool | None = tensor(
        "BOOL", None, "End `messages` with the opening of the assistant's turn. Default: true."
    )
    continue_final_message: bool | None = tensor(
        "BOOL", None, "Leave the last of `messages` open, so that the output continues it. Default: false."
    )
    tools: str | None = tensor("STRING", None, "For `messages`: a JSON list of functions, in OpenAI's form.")
    chat_template_kwargs: str | None = tensor("STRING", None, "For `messages`: a JSON object of template variables.")
    chat_template: str | None = tensor(
        "STRING", None, "For `messages`: a Jinja template to use instead of the model's.", max_bytes=64 * 2**10
    )
    template_time: str | None = tensor(
        "STRING",
        None,
        "For `messages`: the time that the template's `strftime_now` sees, such as `2026-01-31T09:30:00+01:00`."
        " Default: the server's local time.",
        max_bytes=64,
    )
    truncate_prompt_tokens: int | None = tensor("INT32", None, "Keep only the last N tokens of the prompt.", low=1)
    bad_words: tuple[str, ...] = tensor(
        "STRING",
        (),
        "Words whose tokens are never generated, with or without a leading space.",
        shape=Shape.LIST,
        max_items=1024,
        max_bytes=256,
    )
    embedding_bias_words: tuple[str, ...] = tensor(
        "STRING", (), "Words whose every token gets a logit bias.", shape=Shape.LIST, max_items=1024, max_bytes=256
    )
    embedding_bias_weights: tuple[float, ...] = tensor(
        "FP32",
        (),
        "The bias for each of `embedding_bias_words`.",
        shape=Shape.LIST,
        max_items=1024,
        low=-MAX_BIAS,
        high=MAX_BIAS,
    )


@dataclass(frozen=True)
class TokenizedInputs:
    """The outputs of `tokenizer`, which `llm` takes. A client that calls `llm` directly sends them itself."""

    input_ids: tuple[int, ...] | None = tensor(
        "INT32", None, "The prompt. Required.", shape=Shape.LIST, low=-1, tokens=True
    )
    input_lengths: int | None = tensor("INT32", None, "The length of a right-padded `input_ids` row.", low=1)
    images: tuple[bytes, ...] = tensor(
        "STRING", (), "The images whose tokens `input_ids` has, in order.", shape=Shape.LIST, files=True
    )
    bad_words_list: TokenSequences = tensor(
        "INT32", (), "Token sequences never to generate.", shape=Shape.WORDS, max_items=MAX_WORD_TOKENS, tokens=True
    )
    embedding_bias: tuple[float, ...] = tensor(
        "FP32", (), "A logit bias for every token of the vocabulary.", shape=Shape.LIST, low=-MAX_BIAS, high=MAX_BIAS
    )
    prompt_source: str = tensor(
        "STRING", "", "Internal: the name of the input that held the prompt, for error messages.", max_bytes=32
    )


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled and when a sequence ends.

    The engine receives these with defaults resolved. A `max_tokens` of None means until the context is full.
    """

    max_tokens: int | None = tensor(
        "INT32",
        None,
        "The maximum number of tokens to generate. Default: until the context is full.",
        aliases=("request_output_len",),
        low=1,
    )
    min_tokens: int = tensor(
        "INT32", 0, "The number of tokens to generate before any stop applies.", aliases=("min_length",), low=0
    )
    temperature: float = tensor(
        "FP32", 0.0, "0 is greedy. The default becomes 1 if `top_k`, `top_p` or `min_p` is on.", low=0, high=100
    )
    top_k: int = tensor(
        "INT32", 0, "Sample from the k likeliest tokens. 0 or -1 turns it off.", aliases=("runtime_top_k",), low=-1
    )
    top_p: float = tensor(
        "FP32",
        0.0,
        "Sample from the likeliest tokens whose probabilities add up to p. 0 turns it off.",
        aliases=("runtime_top_p",),
        low=0,
        high=1,
    )
    min_p: float = tensor(
        "FP32", 0.0, "Drop tokens whose probability is below this fraction of the highest.", low=0, high=1
    )
    repetition_penalty: float = tensor(
        "FP32", 1.0, "Scales down the logits of tokens in the prompt or the output.", above=0, high=100
    )
    presence_penalty: float = tensor(
        "FP32", 0.0, "Subtracted from the logit of each token in the output.", low=-100, high=100
    )
    frequency_penalty: float = tensor(
        "FP32", 0.0, "Subtracted from a token's logit once for each time that it is in the output.", low=-100, high=100
    )
    seed: int | None = tensor(
        "UINT64", None, "Makes sampling repeatable. Default: a random seed.", aliases=("random_seed",)
    )
    logit_bias_ids: tuple[int, ...] = tensor(
        "INT32", (), "Tokens that get a logit bias.", shape=Shape.LIST, max_items=MAX_BIASES, tokens=True
    )
    logit_bias_values: tuple[float, ...] = tensor(
        "FP32",
        (),
        "The bias for each of `logit_bias_ids`.",
        shape=Shape.LIST,
        max_items=MAX_BIASES,
        low=-MAX_BIAS,
        high=MAX_BIAS,
    )
    allowed_token_ids: tuple[int, ...] = tensor(
        "INT32",
        (),
        "Generate only these tokens. An EOS token must be listed too, except to end a grammar that is complete.",
        shape=Shape.LIST,
        max_items=MAX_ALLOWED_TOKENS,
        tokens=True,
    )
    stop_token_ids: tuple[int, ...] = tensor(
        "INT32",
        (),
        "Tokens that end the output, besides EOS. They are not part of it.",
        shape=Shape.LIST,
        max_items=1024,
        tokens=True,
    )
    stop_words_list: TokenSequences = tensor(
        "INT32",
        (),
        "Token sequences that end the output and stay in it.",
        shape=Shape.WORDS,
        max_items=MAX_WORD_TOKENS,
        tokens=True,
    )
    detect_loops: bool = tensor(
        "BOOL", True, "End an output that keeps repeating itself exactly. Off with `ignore_eos`."
    )
    return_log_probs: bool = tensor("BOOL", False, "Return `output_log_probs` and `cum_log_probs`.")
    return_token_scores: bool = tensor("BOOL", False, "Return `token_scores`.")
    return_prompt_scores: bool = tensor("BOOL", False, "Return `prompt_scores`. The prefix cache is not used.")
    num_top_tokens: int = tensor(
        "INT32", 0, "The number of top logprobs in `token_scores` and `prompt_scores`.", low=0, high=MAX_TOP_LOGPROBS
    )


@dataclass(frozen=True)
class GenerationOptions:
    """The options of one batch row that are not sampling parameters."""

    stop_words: tuple[str, ...] = tensor(
        "STRING",
        (),
        "Strings that end the output and are cut from it.",
        shape=Shape.LIST,
        max_items=1024,
        max_bytes=1024,
    )
    include_stop_str_in_output: bool = tensor("BOOL", False, "Leave the stop word at the end of the text.")
    ignore_eos: bool = tensor("BOOL", False, "Treat the model's EOS tokens as ordinary tokens.")
    end_id: int | None = tensor("INT32", None, "One more EOS token; -1 means `ignore_eos`.", low=-1, tokens=True)
    pad_id: int | None = tensor(
        "INT32",
        None,
        "What `preprocessing` pads with. Elsewhere, `input_lengths` marks the padding.",
        low=-1,
        tokens=True,
    )
    exclude_input_in_output: bool = tensor("BOOL", True, "False starts an unstreamed output with the prompt.")
    skip_special_tokens: bool = tensor("BOOL", True, "Leave special tokens out of the text.")
    kept_special_tokens: tuple[str, ...] = tensor(
        "STRING",
        (),
        "Special tokens to keep despite `skip_special_tokens`.",
        shape=Shape.LIST,
        max_items=64,
        max_bytes=256,
    )
    prompt_text_tokens: int = tensor(
        "INT32",
        0,
        "Return the last N tokens of the prompt as `prompt_text`. They show whether the output starts as reasoning, so"
        " this also turns on `num_reasoning_tokens`.",
        low=0,
    )
    return_token_ids: bool = tensor(
        "BOOL", False, "Return the tokens that `output_ids` leaves out: `prompt_token_ids` and `end_token_id`."
    )
    cache_salt: str = tensor("STRING", "", "Only requests with equal salts share cached prefixes.", max_bytes=1024)
    adapter: str = tensor(
        "STRING",
        "",
        "The name of a [LoRA adapter](adapters.md). Default: the base model.",
        max_bytes=MAX_LORA_NAME_LENGTH,
    )
    guided_decoding_guide_type: str = tensor(
        "STRING",
        "",
        "The kind of [structured output](structured-output.md). `json` is any object, and needs no"
        " `guided_decoding_guide`. `assistant_turn` is internal.",
        choices=("json", "json_schema", "regex", "ebnf_grammar", "choice", "structural_tag", "assistant_turn"),
    )
    guided_decoding_guide: str = tensor(
        "STRING",
        "",
        "The schema, the regex, a GBNF or Lark grammar, a JSON list of strings, or a structural tag as JSON.",
        max_bytes=MAX_GUIDE_BYTES,
    )
    length_penalty: float = tensor(
        "FP32",
        0.0,
        "A finished beam's score is divided by its length to this power. It has no effect without `beam_width`.",
        aliases=("len_penalty",),
        low=-MAX_LENGTH_PENALTY,
        high=MAX_LENGTH_PENALTY,
    )
    early_stopping: bool = tensor(
        "BOOL", True, "End a beam search once `beam_width` beams have finished. False goes on while one scores better."
    )
    never_stop_early: bool = tensor(
        "BOOL", False, "Go on with a beam search while any beam could still win: transformers' `early_stopping=never`."
    )
    resumed_ids: tuple[int, ...] = tensor(
        "INT32",
        (),
        "To resume a stream: the output tokens of all its samples so far, joined.",
        shape=Shape.LIST,
        tokens=True,
    )
    resumed_lengths: tuple[int, ...] = tensor(
        "INT32",
        (),
        "How many of `resumed_ids` each sample has, or -1 if it has ended. They are not sent again.",
        shape=Shape.LIST,
        low=-1,
    )
    replay_ids: tuple[int, ...] = tensor(
        "INT32",
        (),
        "To [check an earlier answer](requests.md#replaying-an-answer) in one prefill: its tokens, and then its end"
        " token if it had one. The output ends with the first token that differs. -1 may pad it.",
        shape=Shape.LIST,
        low=-1,
        tokens=True,
    )
    replay_sample_index: int = tensor(
        "INT32", 0, "Which of its request's samples `replay_ids` was.", low=0, high=MAX_SAMPLES - 1
    )

    @property
    def ignores_eos(self) -> bool:
        return self.ignore_eos or self.end_id == -1


@dataclass(frozen=True)
class ResponseOptions:
    """How the whole request is answered. These must be the same in every batch row."""

    stream: bool = tensor("BOOL", False, "Send the output as it is generated.", aliases=("streaming",))
    stream_gap_s: float = tensor(
        "FP32", 0.0, "The minimum time between a sample's responses. The last one is never delayed.", low=0
    )
    num_return_sequences: int = tensor(
        "INT32",
        1,
        "The number of samples. They share the prompt's KV blocks. With `beam_width`, how many of the best beams to"
        " return: by default all of them, or one in a stream.",
        low=1,
        high=MAX_SAMPLES,
    )
    beam_width: int = tensor(
        "INT32", 1, "Above 1, the width of a [beam search](beam-search.md).", low=1, high=MAX_BEAM_WIDTH
    )
    return_output_ids: bool = tensor("BOOL", False, "Return `output_ids` and `sequence_length`, as `llm` always does.")
    return_num_input_tokens: bool = tensor("BOOL", False, "Return `num_input_tokens` and `num_cached_tokens`.")
    return_num_output_tokens: bool = tensor("BOOL", False, "Return `num_output_tokens`.")
    return_stop_reason: bool = tensor("BOOL", False, "Return `stop_reason`.")
    return_seed: bool = tensor("BOOL", False, "Return `used_seed`.")
    return_system_fingerprint: bool = tensor("BOOL", False, "Return `system_fingerprint`.")
    return_perf_metrics: bool = tensor("BOOL", False, "Return the outputs on KV blocks, timing and draft tokens.")
    return_kv_cache_reuse_stats: bool = tensor("BOOL", False, "An older name for `return_perf_metrics`.")
    priority: int = tensor(
        "INT32", DEFAULT_PRIORITY, "1 is served first and preempted last. 0 means the default.", low=0, high=100
    )
    time_limit_s: float | None = tensor("FP32", None, "Seconds after which to end with `timeout`.", above=0, high=1e6)
    ticket: str = tensor("STRING", "", "A unique name by which a `stop` request can end this one.", max_bytes=128)
    acknowledge: bool = tensor("BOOL", False, "Send an empty response as soon as the request is accepted.")

    @property
    def width(self) -> int:
        """How many sequences of each batch row the engine runs at once."""
        return max(self.beam_width, self.num_return_sequences)

    @property
    def width_field(self) -> str:
        """The input that an error about `width` names."""
        return "beam_width" if self.beam_width > 1 else "num_return_sequences"


@dataclass(frozen=True)
class ControlInputs:
    """Inputs that make a request to `llm` a command rather than a generation."""

    stop: bool = tensor(
        "BOOL", False, "Abort the request with this `ticket` or, without one, all with this request id."
    )
    describe: bool = tensor("BOOL", False, "Return the model's name, limits and health, as JSON in `description`.")
    inspect: str = tensor(
        "STRING",
        "",
        "Return this [report](diagnosing.md#routes), as JSON in `description`.",
        choices=("status", "iterations", "perf_metrics", "trace"),
    )
    cancel: str = tensor(
        "STRING",
        "",
        "Cancel the request that has this `id` in the status report. `description` says whether there was one.",
        max_bytes=64,
    )
    update: str = tensor(
        "STRING",
        "",
        "An [update](updates.md#through-triton) of the adapters or the weights, as JSON. `description` has the result.",
        max_bytes=8192,
    )
    stalled_readers: int = tensor("INT32", 0, "Internal: how many of a gateway's clients have stopped reading.", low=0)
    refused: str = tensor(
        "STRING", "", "Internal: a gateway's refusals since its last report, as JSON counts by reason.", max_bytes=1024
    )


@dataclass(frozen=True)
class SequenceRequest:
    """One output of one prompt, as the engine receives it. All of the engine's state for it derives from this."""

    id: int
    """Assigned by the server, in order of arrival."""
    parent_id: int
    """The samples of one prompt have the same parent. They share its KV blocks even with the prefix cache off."""
    sample_index: int
    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    bad_words: TokenSequences = ()
    priority: int = DEFAULT_PRIORITY
    output_ids: tuple[int, ...] = ()
    """Tokens that an earlier engine generated before it failed."""
    grammar: Grammar | None = None
    cache_salt: str = ""
    lora_name: str = ""
    """The engine's key for a LoRA adapter, from `checkpoint/lora.py`. Empty for the base model."""
    user: str = ""
    """The name of the request's API key, or else its `user` field. Users of equal priority get fair shares."""
    pooling: PoolingParams | None = None
    """Set for an input of an embedding model or a reranker. `sampling` is then not read."""
    beam_search: BeamSearchParams | None = None
    """Set by the frontend: this request stands for one result of a whole search. The engine's `BeamDriver` takes it,
    and the scheduler never sees it."""
    beam_step: BeamStep | None = None
    """Set by the `BeamDriver`: this request is one step of one running beam. The scheduler runs it, and the frontend
    never sees it. No request has both `beam_search` and `beam_step`."""
    images: tuple[ImageInput, ...] = ()
    """In their order in the prompt."""
    replay_ids: tuple[int, ...] = ()
    """For a replay, the whole output that a client claims for this request. See `scheduler/replay.py`."""

    @property
    def priority_key(self) -> tuple[int, int]:
        """Among one user's sequences, the one with the lowest key is admitted first and preempted last."""
        return self.priority, self.id

    @property
    def is_first_sample(self) -> bool:
        """Whether it stands for its prompt where prompts are counted. A replay is its prompt's only sample."""
        return self.sample_index == 0 or bool(self.replay_ids)


def random_seed() -> int:
    """Returns a seed below 2**53, so that a client whose JSON numbers are doubles can send it back."""
    return secrets.randbits(53)


def strip_padding(input_ids: tuple[int, ...], input_lengths: int | None) -> tuple[int, ...]:
    if input_lengths is not None and input_lengths > len(input_ids):
        problem = f"must be at most {len(input_ids)}, the length of input_ids, not {input_lengths}"
        raise RequestError.invalid("input_lengths", problem)
    prompt_ids = input_ids[:input_lengths]
    if -1 in prompt_ids:
        raise RequestError.invalid(
            "input_ids", "must be at least 0, not -1, which is only for padding beyond input_lengths"
        )
    return prompt_ids
