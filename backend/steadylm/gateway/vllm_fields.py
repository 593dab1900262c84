"""The fields that vLLM adds to both completions and chat completions, besides those for sampling and grammars."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from steadylm.gateway.request_body import RequestPart, bounded_like, unsupported

_DISAGGREGATION = unsupported("disaggregated serving")
_PLUGINS = unsupported("running a plugin")


class VllmFields(RequestPart):
    model_config = ConfigDict(extra="forbid")

    return_token_ids: bool = Field(False, description="Return `prompt_token_ids` and `token_ids`, with the end token.")
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write a token as `token_id:7`.")
    prompt_logprobs: int | None = bounded_like("num_top_tokens")
    request_id: str | None = Field(None, pattern=r"^[ -~]{1,100}$", description="It ends the response's `id`.")

    truncation_side: Annotated[Literal["left", "right"], unsupported("cutting a prompt's end", "left")] = "left"
    logprob_token_ids: Annotated[Any, unsupported("choosing tokens to score", advice="ask for top logprobs")] = None
    repetition_detection: Annotated[Any, unsupported("tuning the detection of loops", advice="use detect_loops")] = None
    watermarking: Annotated[bool, unsupported("watermarking")] = False
    kv_transfer_params: Annotated[Any, _DISAGGREGATION] = None
    ec_transfer_params: Annotated[Any, _DISAGGREGATION] = None
    logits_processors: Annotated[Any, _PLUGINS] = None
    vllm_xargs: Annotated[Any, _PLUGINS] = None

    session_id: str | None = Field(None, description="No effect: requests are routed by their prompts.")
    stream_interval: int | None = Field(None, description="No effect: the server's setting and its load size a chunk.")
    routed_experts_prompt_start: int | None = Field(None, description="No effect: experts are not returned.")
    return_token_offsets: bool | None = Field(None, description="No effect: it is for vLLM's render routes.")
    return_mm_kwargs: bool | None = Field(None, description="No effect: it is for vLLM's render routes.")
