import pytest

from steadylm.gateway.chat import ChatRequest
from steadylm.gateway.errors import ApiError
from steadylm.gateway.field_suggestions import suggest_field

MEANT = {
    "max_token": "max_tokens",
    "maxTokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "temprature": "temperature",
    "repitition_penalty": "repetition_penalty",
    "topk": "top_k",
    "log_probs": "logprobs",
    "tool": "tools",
    "stop_sequences": "stop",
} | dict.fromkeys(("top_a", "typical_p", "mode", "score", "reasoning", "prompt", "thinking", "max_time", "", "_"))


@pytest.mark.parametrize(("name", "meant"), MEANT.items())
def test_a_name_is_suggested_only_if_it_means_the_same(name, meant):
    with pytest.raises(ApiError) as refusal:
        ChatRequest.model_validate({"messages": [], name: 1})
    assert str(refusal.value) == f"{name} is not a known field" + (f" (did you mean {meant}?)" if meant else "")
    assert (refusal.value.status, refusal.value.param) == (400, name)


def test_no_field_passes_for_a_spelling_of_another():
    fields = ChatRequest.model_fields.keys()
    suggested = {name: meant for name in fields if (meant := suggest_field(name, fields - {name}))}
    assert suggested == {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
