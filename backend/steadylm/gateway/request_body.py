"""The request fields that all three APIs share, and the input tensors that they become."""

import time
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from steadylm.gateway.errors import ApiError
from steadylm.gateway.field_suggestions import suggest_field
from steadylm.gateway.triton_client import INPUT_FIELDS
from steadylm.protocol.request import DEFAULT_PRIORITY, MAX_BIAS
from steadylm.protocol.response import ServerInfo
from steadylm.system.errors import did_you_mean, short_repr

_STARTED_AT = int(time.time())
INT32_MAX = 2**31 - 1
TokenId = Annotated[int, Field(ge=0, le=INT32_MAX)]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1)]
Count = Annotated[int, Field(ge=1, le=INT32_MAX)]
JsonObject = dict[str, Any]
Key = TypeVar("Key")
Value = TypeVar("Value")
# A validation error costs far more than a valid item, so every collection stops at its first error.
FailFastList = Annotated[list[Value], Field(fail_fast=True)]
FailFastDict = Annotated[dict[Key, Value], Field(fail_fast=True)]

_SMALLEST_TOP_P = 1e-30  # a smaller value would round to 0 in float32, which means "off"
_MAX_SHOWN_NAME = 60
FIELD_NAMES = {
    "adapter": "model",
    "stop_words": "stop",
    "num_return_sequences": "n",
    "logit_bias_ids": "logit_bias",
    "logit_bias_values": "logit_bias",
}


def json_text(value: Any, fallback: Callable[[Any], Any] | None = None) -> str:
    return pydantic_core.to_json(value, fallback=fallback).decode()


def bounded_like(tensor: str, default: Any = None) -> Any:
    """A numeric field with the same range as an input tensor."""
    field = INPUT_FIELDS[tensor]
    return Field(default, ge=field.low, gt=field.above, le=field.high or INT32_MAX)


def unsupported(feature: str, *neutral: Any, advice: str = "leave it out") -> AfterValidator:
    """For a field that is accepted only if it is empty, or has one of the `neutral` values."""

    def check(value: Any) -> Any:
        if value and value not in neutral:
            raise ValueError(f"cannot be honoured, as {feature} is not supported; {advice}")
        return value

    return AfterValidator(check)


def _check_not_empty(token_ids: list[int]) -> list[int]:
    if not token_ids:
        raise ValueError("is empty, which would allow no token; leave it out to allow all")
    return token_ids


class RequestPart(BaseModel):
    """An object inside a request. Unknown keys are ignored, because clients send back objects that they received."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class RequestBody(RequestPart):
    """A whole request. An unknown field is refused, because it is probably misspelled."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(None, description="A LoRA adapter or the base model. Ignored if there are no adapters.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_field(cls, given: Any) -> Any:
        """This raises at the first one that is not null. pydantic would build an error for each."""
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        unknown = next((key for key, value in given.items() if key not in known and value is not None), None)
        if unknown is not None:
            name = unknown[:_MAX_SHOWN_NAME]
            meant = suggest_field(name, known)
            raise ApiError.invalid(name, "is not a known field" + (f" (did you mean {meant}?)" if meant else ""))
        return {key: given[key] for key in known if key in given}


class StreamOptions(RequestPart):
    include_usage: bool | None = Field(None, description="Default: false, unless `continuous_usage_stats` is true.")
    continuous_usage_stats: bool = False

    @property
    def wants_usage(self) -> bool:
        """trtllm-serve's clients send `continuous_usage_stats` alone."""
        return self.continuous_usage_stats if self.include_usage is None else self.include_usage


class LoraRequest(RequestPart):
    """trtllm-serve's way to choose an adapter."""

    lora_name: str
    lora_path: Annotated[
        str, unsupported("loading an adapter with a request (POST /v1/load_lora_adapter loads one)")
    ] = ""


class SamplingBody(RequestBody):
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float = bounded_like("temperature", 1.0)
    top_p: float | None = bounded_like("top_p")
    presence_penalty: float | None = bounded_like("presence_penalty")
    frequency_penalty: float | None = bounded_like("frequency_penalty")
    seed: Seed | None = None
    stop: str | FailFastList[str] = []
    logit_bias: FailFastDict[TokenId, Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = {}
    user: str | None = Field(None, description="Who gets a fair share, unless the server has several API keys.")

    # trtllm-serve's extensions
    top_k: int | None = bounded_like("top_k")
    min_p: float | None = bounded_like("min_p")
    repetition_penalty: float | None = bounded_like("repetition_penalty")
    min_tokens: int | None = bounded_like("min_tokens")
    stop_token_ids: FailFastList[TokenId] = []
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Count | None = None
    cache_salt: str | None = None
    priority: float | None = Field(None, ge=0, le=1, description="1 is served first. The default is 0.5.")
    use_beam_search: Annotated[bool, unsupported("beam search in this API", advice="use /v1/chat/completions")] = False
    lora_request: LoraRequest | None = None
    disaggregated_params: Annotated[Any, unsupported("disaggregated serving")] = None
    length_penalty: float | None = Field(None, description="No effect: it is for beam search.")
    early_stopping: bool | Literal["never"] | None = Field(None, description="No effect: it is for beam search.")
    top_p_min: float | None = Field(None, description="No effect: top_p does not decay.")
    prompt_ignore_length: int | None = Field(None, description="No effect: those penalties never count the prompt.")
    spaces_between_special_tokens: bool | None = Field(None, description="No effect: none are added.")

    # vLLM's extensions
    bad_words: FailFastList[str] = []
    allowed_token_ids: Annotated[FailFastList[TokenId], AfterValidator(_check_not_empty)] | None = None

    # steadylm's extensions
    detect_loops: bool | None = None
    time_limit_s: float | None = bounded_like("time_limit_s")
    return_receipt: bool = Field(False, description="Return a `receipt`, which `steadylm verify` can check.")

    def chosen_adapter(self, server_info: ServerInfo) -> str | None:
        adapter = adapter_named(self.model, server_info)
        if self.lora_request is None:
            return adapter
        name = self.lora_request.lora_name
        if name not in server_info.adapters:
            raise not_served("lora_request.lora_name", name, server_info)
        if adapter not in (None, name):
            raise ApiError.invalid(
                "lora_request", f"names the adapter {name}, and model names {adapter}; give only one"
            )
        return name

    def sampling_inputs(self, server_info: ServerInfo) -> dict[str, Any]:
        """An absent field is left to the server's default.

        The temperature is always sent, because its default is 0 in Triton's API and 1 here. So the gateway itself
        applies the one that the server has taken from the checkpoint.
        """
        temperature = self.temperature
        if "temperature" not in self.model_fields_set:
            temperature = server_info.sampling_defaults.get("temperature", temperature)
        greedy = self.top_p is not None and self.top_p < _SMALLEST_TOP_P
        return {name: getattr(self, name) for name in _PASSED_THROUGH} | {
            "temperature": temperature,
            "top_k": 1 if greedy else self.top_k,
            "stop_words": [self.stop] if isinstance(self.stop, str) else self.stop,
            "logit_bias_ids": list(self.logit_bias),
            "logit_bias_values": list(self.logit_bias.values()),
            "priority": tensor_priority(self.priority),
        }

    def field_names(self) -> dict[str, str]:
        return {name: name for name in type(self).model_fields} | FIELD_NAMES


# These fields go to the tensor of the same name. `stop` goes to `stop_words`, as the `stop` tensor aborts a request.
# Those of beam search are sent only with one.
_PASSED_THROUGH = (SamplingBody.model_fields.keys() & INPUT_FIELDS.keys()) - {
    "stop",
    "length_penalty",
    "early_stopping",
}


def tensor_priority(priority: float | None) -> int | None:
    """From least to most urgent, the API's priority runs from 0 to 1, and the tensor's from 100 to 1."""
    return None if priority is None else max(round(2 * DEFAULT_PRIORITY * (1 - priority)), 1)


def adapter_named(name: str | None, server_info: ServerInfo) -> str | None:
    """The LoRA adapter that a request's `model` selects, or None for the base model.

    Without adapters, the name is ignored. With adapters, an unknown name gets 404.
    """
    if name in server_info.adapters:
        return name
    if name and (server_info.adapters or server_info.loads_adapters) and name != server_info.model_name:
        raise not_served("model", name, server_info)
    return None


def not_served(param: str, name: str, server_info: ServerInfo) -> ApiError:
    hint = did_you_mean(name, (server_info.model_name, *server_info.adapters))
    message = f"{param} {short_repr(name)} is not served here{hint}; /v1/models lists the model and its adapters"
    return ApiError(404, message, param, "model_not_found")


def model_cards(server_info: ServerInfo) -> list[JsonObject]:
    return [model_card(name, server_info) for name in (server_info.model_name, *server_info.adapters)]


def model_card(name: str, server_info: ServerInfo) -> JsonObject:
    adapter, base = adapter_named(name, server_info), server_info.model_name
    card = {"id": adapter or base, "object": "model", "created": _STARTED_AT, "owned_by": "steadylm"}
    return card | {"max_model_len": server_info.max_seq_len} | ({"parent": base} if adapter else {})
