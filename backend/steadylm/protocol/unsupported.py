"""TensorRT-LLM's inputs for features that steadylm lacks.

The models declare these inputs so that a client that always sends an empty or neutral value keeps working. Any other
value is refused with the reason.
"""

from typing import NamedTuple

from steadylm.protocol.errors import RequestError
from steadylm.protocol.fields import InputRow


class UnsupportedInput(NamedTuple):
    name: str
    dtype: str
    feature: str
    neutral_values: tuple[float, ...] = ()
    """Values that ask for nothing, and so are accepted."""
    dims: tuple[int, ...] = (1,)


_TOP_P_DECAY = "top-p decay"
_LOGITS = "returning logits"
_INLINE_LORA = "LoRA by weights or ids in the request (`adapter` names one that the server was started with)"
_PROMPT_TUNING = "prompt tuning"
_ENCODER = "the encoder-decoder architecture"
_DRAFTING = "drafting by the caller"
_VISION = "this form of image input (`images` takes image files)"
_VIDEO = "video input"
_RETENTION = "choosing which KV blocks to keep"
_LOOKAHEAD = "lookahead decoding"
_LIST, _MATRIX, _FRAMES = (-1,), (-1, -1), (-1, -1, -1, -1)

UNSUPPORTED_INPUTS = {
    # Every model that generates text declares the inputs of "ensemble".
    "ensemble": (
        UnsupportedInput("beam_search_diversity_rate", "FP32", "diverse beam search", (0,)),
        UnsupportedInput("runtime_top_p_decay", "FP32", _TOP_P_DECAY, (1,)),
        UnsupportedInput("runtime_top_p_min", "FP32", _TOP_P_DECAY),
        UnsupportedInput("runtime_top_p_reset_ids", "INT32", _TOP_P_DECAY),
        UnsupportedInput("return_context_logits", "BOOL", _LOGITS, (False,)),
        UnsupportedInput("return_generation_logits", "BOOL", _LOGITS, (False,)),
        UnsupportedInput("lora_task_id", "UINT64", _INLINE_LORA),
        UnsupportedInput("lora_weights", "FP16", _INLINE_LORA, dims=_MATRIX),
        UnsupportedInput("lora_config", "INT32", _INLINE_LORA, dims=_MATRIX),
        UnsupportedInput("prompt_embedding_table", "FP16", _PROMPT_TUNING, dims=_MATRIX),
        UnsupportedInput("prompt_vocab_size", "INT32", _PROMPT_TUNING, (0,)),
        UnsupportedInput("prompt_table_extra_id", "UINT64", _PROMPT_TUNING, (0,)),
        UnsupportedInput("prompt_table_extra_ids", "UINT64", _PROMPT_TUNING, dims=_LIST),
        UnsupportedInput("decoder_text_input", "STRING", _ENCODER),
        UnsupportedInput("decoder_input_ids", "INT32", _ENCODER, dims=_LIST),
        UnsupportedInput("decoder_input_lengths", "INT32", _ENCODER),
        UnsupportedInput("draft_input_ids", "INT32", _DRAFTING, dims=_LIST),
    ),
    "tensorrt_llm": (
        UnsupportedInput("draft_logits", "FP32", _DRAFTING, dims=_MATRIX),
        UnsupportedInput("draft_acceptance_threshold", "FP32", _DRAFTING, (0,)),
        UnsupportedInput("encoder_input_features", "FP16", _ENCODER, dims=_MATRIX),
        UnsupportedInput("encoder_output_lengths", "INT32", _ENCODER, (0,)),
        UnsupportedInput("cross_attention_mask", "BOOL", _ENCODER, dims=_MATRIX),
        UnsupportedInput("skip_cross_attn_blocks", "BOOL", _ENCODER, (False, True)),
        UnsupportedInput("mrope_rotary_cos_sin", "FP32", _VISION, dims=_LIST),
        UnsupportedInput("mrope_position_deltas", "INT64", _VISION, (0,)),
        UnsupportedInput("context_phase_params", "UINT8", "disaggregated serving", dims=_LIST),
        UnsupportedInput("retention_token_range_starts", "INT32", _RETENTION, dims=_LIST),
        UnsupportedInput("retention_token_range_ends", "INT32", _RETENTION, dims=_LIST),
        UnsupportedInput("retention_token_range_priorities", "INT32", _RETENTION, dims=_LIST),
        UnsupportedInput("retention_token_range_durations_ms", "INT32", _RETENTION, dims=_LIST),
        UnsupportedInput("retention_decode_priority", "INT32", _RETENTION),
        UnsupportedInput("retention_decode_duration_ms", "INT32", _RETENTION),
        UnsupportedInput("lookahead_window_size", "INT32", _LOOKAHEAD, (1,)),
        UnsupportedInput("lookahead_ngram_size", "INT32", _LOOKAHEAD, (1,)),
        UnsupportedInput("lookahead_verification_set_size", "INT32", _LOOKAHEAD, (0,)),
    ),
    "tensorrt_llm_bls": (
        UnsupportedInput("num_draft_tokens", "INT32", _DRAFTING, (0,)),
        UnsupportedInput("use_draft_logits", "BOOL", _DRAFTING, (False,)),
        UnsupportedInput("image_input", "FP16", _VISION, dims=(-1, 3, -1, -1)),
        UnsupportedInput("image_bytes_input", "UINT8", _VISION, dims=_FRAMES),
        UnsupportedInput("image_url_input", "STRING", _VISION),
        UnsupportedInput("video_bytes_input", "UINT8", _VIDEO, dims=_FRAMES),
    ),
    "preprocessing": (
        UnsupportedInput("DECODER_QUERY", "STRING", _ENCODER),
        UnsupportedInput("PROMPT_TABLE_EXTRA_ID", "UINT64", _PROMPT_TUNING, (0,)),
        UnsupportedInput("IMAGE_BYTES", "UINT8", _VISION, dims=_FRAMES),
        UnsupportedInput("IMAGE_URL", "STRING", _VISION),
        UnsupportedInput("VIDEO_BYTES", "UINT8", _VIDEO, dims=_FRAMES),
    ),
}
"""By the model that declares them."""

_BY_NAME = {each.name: each for inputs in UNSUPPORTED_INPUTS.values() for each in inputs}


def check_supported(row: InputRow) -> None:
    """Raise RequestError if the row asks for a feature that steadylm lacks."""
    for name, entry in _BY_NAME.items():
        if name in row and any(value not in entry.neutral_values for value in row[name]):
            allowed = " or ".join(str(value).lower() for value in entry.neutral_values)
            remedy = f"leave it out or send {allowed}" if allowed else "leave it out"
            raise RequestError.invalid(name, f"cannot be honoured, as {entry.feature} is not supported; {remedy}")
