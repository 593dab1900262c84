"""Inputs that only TensorRT-LLM's inner models have, for features that steadylm lacks.

As with `core/unsupported.py`, an empty or neutral value passes, and any other is refused with the reason.
"""

from collections.abc import Iterable
from typing import NamedTuple

from steadylm.core.fields import Field, Row
from steadylm.core.unsupported import Unsupported, refuse_unsupported
from steadylm.serving.contract import TensorSpec


class Lacking(NamedTuple):
    spec: TensorSpec
    entry: Unsupported


def _lacking(feature: str, name: str, dtype: str, *neutral: float, dims: tuple[int, ...] = (1,)) -> Lacking:
    return Lacking(TensorSpec(name, dtype, dims), Unsupported(Field(dtype, feature, name=name), neutral))


_DRAFTING = "drafting by the caller"
_ENCODER = "the encoder-decoder architecture"
_VISION = "image and video input"
_RETENTION = "choosing which KV blocks to keep"
_LOOKAHEAD = "lookahead decoding"
_LIST, _MATRIX, _FRAMES = (-1,), (-1, -1), (-1, -1, -1, -1)

OF_TENSORRT_LLM = (
    _lacking(_DRAFTING, "draft_logits", "FP32", dims=_MATRIX),
    _lacking(_DRAFTING, "draft_acceptance_threshold", "FP32", 0),
    _lacking(_ENCODER, "encoder_input_features", "FP16", dims=_MATRIX),
    _lacking(_ENCODER, "encoder_output_lengths", "INT32", 0),
    _lacking(_ENCODER, "cross_attention_mask", "BOOL", dims=_MATRIX),
    _lacking(_ENCODER, "skip_cross_attn_blocks", "BOOL", False, True),
    _lacking(_VISION, "mrope_rotary_cos_sin", "FP32", dims=_LIST),
    _lacking(_VISION, "mrope_position_deltas", "INT64", 0),
    _lacking("disaggregated serving", "context_phase_params", "UINT8", dims=_LIST),
    _lacking(_RETENTION, "retention_token_range_starts", "INT32", dims=_LIST),
    _lacking(_RETENTION, "retention_token_range_ends", "INT32", dims=_LIST),
    _lacking(_RETENTION, "retention_token_range_priorities", "INT32", dims=_LIST),
    _lacking(_RETENTION, "retention_token_range_durations_ms", "INT32", dims=_LIST),
    _lacking(_RETENTION, "retention_decode_priority", "INT32"),
    _lacking(_RETENTION, "retention_decode_duration_ms", "INT32"),
    _lacking(_LOOKAHEAD, "lookahead_window_size", "INT32", 1),
    _lacking(_LOOKAHEAD, "lookahead_ngram_size", "INT32", 1),
    _lacking(_LOOKAHEAD, "lookahead_verification_set_size", "INT32", 0),
)
OF_BLS = (
    _lacking(_DRAFTING, "num_draft_tokens", "INT32", 0),
    _lacking(_DRAFTING, "use_draft_logits", "BOOL", False),
    _lacking(_VISION, "image_input", "FP16", dims=(-1, 3, -1, -1)),
    _lacking(_VISION, "image_bytes_input", "UINT8", dims=_FRAMES),
    _lacking(_VISION, "image_url_input", "STRING"),
    _lacking(_VISION, "video_bytes_input", "UINT8", dims=_FRAMES),
)
OF_PREPROCESSING = (
    _lacking(_ENCODER, "DECODER_QUERY", "STRING"),
    _lacking("prompt tuning", "PROMPT_TABLE_EXTRA_ID", "UINT64", 0),
    _lacking(_VISION, "IMAGE_BYTES", "UINT8", dims=_FRAMES),
    _lacking(_VISION, "IMAGE_URL", "STRING"),
    _lacking(_VISION, "VIDEO_BYTES", "UINT8", dims=_FRAMES),
)
_ENTRIES = {lacking.spec.name: lacking.entry for lacking in (*OF_TENSORRT_LLM, *OF_BLS, *OF_PREPROCESSING)}


def specs(inputs: Iterable[Lacking]) -> list[TensorSpec]:
    return [lacking.spec for lacking in inputs]


def refuse_lacking(rows: list[Row]) -> None:
    if given := [_ENTRIES[name] for name in rows[0] if name in _ENTRIES]:
        for row in rows:
            refuse_unsupported(row, given)
