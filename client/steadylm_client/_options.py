"""The options of a request.

Each tensor's name and type derive from `Options`, which a test compares with the server's.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypedDict

Image: TypeAlias = bytes | os.PathLike[str] | str
"""An image file's bytes, its path as a `pathlib.Path`, or a `data:` URL."""


class Message(TypedDict):
    role: str
    content: str | Sequence[Mapping[str, Any]]
    """Text, or parts such as `{"type": "text", "text": "Hi"}` and `{"type": "image", "image": Path("cat.jpg")}`."""


Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
"""Text, messages for the model's chat template, or token ids."""


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`: the server's input tensors. None leaves the server's default."""

    # The model
    adapter: str | None

    # The prompt
    images: Sequence[Image] | None
    add_special_tokens: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    tools: str | None
    chat_template: str | None
    chat_template_kwargs: str | None
    template_time: str | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    input_lengths: int | None
    pad_id: int | None

    # Choosing tokens
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: Annotated[int, "UINT64"] | None
    num_return_sequences: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias_ids: Sequence[int] | None
    logit_bias_values: Sequence[float] | None
    embedding_bias_words: Sequence[str] | None
    embedding_bias_weights: Sequence[float] | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    guided_decoding_guide_type: str | None
    guided_decoding_guide: str | None

    # Beam search
    beam_width: int | None
    length_penalty: float | None
    early_stopping: bool | None
    never_stop_early: bool | None

    # Ending
    max_tokens: int | None
    min_tokens: int | None
    stop_words: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    stop_words_list: Sequence[Sequence[int]] | None
    end_id: int | None
    ignore_eos: bool | None
    detect_loops: bool | None
    time_limit_s: float | None

    # Checking an earlier answer
    replay_ids: Sequence[int] | None
    replay_sample_index: int | None

    # The answer
    priority: int | None
    return_log_probs: bool | None
    return_seed: bool | None
    return_system_fingerprint: bool | None
    include_stop_str_in_output: bool | None
    exclude_input_in_output: bool | None
    skip_special_tokens: bool | None


class _PoolingOptions(TypedDict, total=False):
    prompt_name: str | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    cache_salt: str | None
    priority: int | None
    time_limit_s: float | None


class EmbedOptions(_PoolingOptions, total=False):
    """The keywords of `embed`: an embedding model's input tensors."""

    add_special_tokens: bool | None
    dimensions: int | None
    normalize: bool | None


class ScoreOptions(_PoolingOptions, total=False):
    """The keywords of `score`: a reranker's input tensors."""

    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None
    use_activation: bool | None
