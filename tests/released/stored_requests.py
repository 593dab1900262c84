"""The requests whose answers are stored. Changing one means recording it again from the released commit."""

import json
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.support.openai import call_gateway

STORY = "Once upon a time, in a village by the sea,"
REPETITIVE = "red green blue, red green blue, red green blue, red green"
LONG = " ".join(f"Item {number} costs {number * 7 % 31} dollars." for number in range(40)) + " Item 3 costs"
CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "Name three rivers."}]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "add_person", "parameters": PERSON}}]

TRITON_REQUESTS = {
    "greedy": {"text_input": STORY},
    "unicode": {"text_input": "Übersetze „naïve café“ 🙂 ins Chinesische: 你好"},
    "chunked prefill": {"text_input": LONG},
    "repetitive": {"text_input": REPETITIVE},
    "token ids": {"input_ids": [504, 3575, 282, 4649, 314]},
    "messages": {"messages": json.dumps(CHAT)},
    "truncated prompt": {"text_input": LONG, "truncate_prompt_tokens": 20},
    "temperature": {"text_input": STORY, "temperature": 0.8, "seed": 1},
    "top_k": {"text_input": STORY, "top_k": 20, "seed": 2},
    "top_p": {"text_input": STORY, "top_p": 0.9, "seed": 3},
    "min_p": {"text_input": STORY, "min_p": 0.05, "temperature": 1.3, "seed": 4},
    "largest seed": {"text_input": STORY, "temperature": 1.0, "seed": 2**64 - 1},
    "several samples": {"text_input": STORY, "temperature": 1.0, "seed": 5, "num_return_sequences": 3},
    "repetition penalty": {"text_input": REPETITIVE, "repetition_penalty": 1.5},
    "presence and frequency": {"text_input": REPETITIVE, "presence_penalty": 1.0, "frequency_penalty": 2.0},
    "logit bias": {"text_input": STORY, "logit_bias_ids": [260, 253], "logit_bias_values": [-20.0, 3.0]},
    "bad words": {"text_input": "The capital of France is", "bad_words": ["Paris"]},
    "stop word": {"text_input": REPETITIVE, "stop_words": ["n bl"], "return_stop_reason": True},
    "min_tokens": {"messages": json.dumps([{"role": "user", "content": "Say yes."}]), "min_tokens": 12},
    "regex": {"text_input": STORY, "guided_decoding_guide_type": "regex", "guided_decoding_guide": " [a-m ]{20}"},
    "token scores": {"text_input": STORY, "max_tokens": 4, "return_token_scores": True, "num_top_tokens": 3},
    "prompt scores": {"text_input": "Hi 🙂 there", "max_tokens": 1, "return_prompt_scores": True, "num_top_tokens": 1},
    "refused": {"text_input": STORY, "top_p": 2.0},
}

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_PERSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
OPENAI_REQUESTS = {
    "chat, greedy": (_CHAT, {"messages": CHAT, "temperature": 0, "logprobs": True, "top_logprobs": 2}),
    "chat, seeded": (_CHAT, {"messages": CHAT, "seed": 6, "logprobs": True}),
    "chat, two choices": (_CHAT, {"messages": CHAT, "seed": 7, "n": 2, "top_p": 0.8}),
    "chat, penalties": (_CHAT, {"messages": CHAT, "seed": 8, "frequency_penalty": 1.0, "logit_bias": {"504": -100}}),
    "chat, schema": (_CHAT, {"messages": CHAT, "seed": 9, "response_format": _PERSON_FORMAT, "logprobs": True}),
    "chat, choice": (_CHAT, {"messages": CHAT, "seed": 1, "response_format": {"type": "choice", "choice": ["a", "b"]}}),
    "chat, forced call": (
        _CHAT,
        {"messages": CHAT, "temperature": 0, "tools": TOOLS, "tool_choice": TOOLS[0], "max_tokens": 48},
    ),
    "completion, seeded": (_COMPLETIONS, {"prompt": STORY, "seed": 10, "logprobs": 1}),
    "completion, two prompts": (_COMPLETIONS, {"prompt": [STORY, REPETITIVE], "temperature": 0, "stop": ["."]}),
    "completion, best_of": (_COMPLETIONS, {"prompt": STORY, "seed": 11, "best_of": 3}),
    "completion, scored echo": (_COMPLETIONS, {"prompt": STORY, "echo": True, "logprobs": 1, "max_tokens": 0}),
    "response": (
        "/v1/responses",
        {"input": "Name a color.", "temperature": 0, "max_output_tokens": 16, "store": False},
    ),
    "too long": (_COMPLETIONS, {"prompt": [5] * 9000}),
    "bad token": (_COMPLETIONS, {"prompt": [10**6]}),
    "bad bias": (_CHAT, {"messages": CHAT, "logit_bias": {"999999": 1}}),
    "bad regex": (_CHAT, {"messages": CHAT, "response_format": {"type": "regex", "regex": "("}}),
    "bad template": (_CHAT, {"messages": CHAT, "chat_template": "{% if"}),
}

_VARYING_KEYS = {"id", "created", "created_at", "model", "prompt_tokens_details", "input_tokens_details", "message"}
_VARYING_KEYS |= {"seed", "system_fingerprint"}


def ask_triton(server, name):
    """An error keeps its status and loses its wording, which may change."""
    body = {"max_tokens": 16, "return_log_probs": True, "return_output_ids": True} | TRITON_REQUESTS[name]
    response = requests.post(f"http://{server.http}/v2/models/ensemble/generate", json=body, timeout=120)
    answer = response.json()
    if not response.ok:
        return {"status": response.status_code, "prefix": answer["error"].partition("INVALID_ARG: ")[1]}
    return answer | {key: json.loads(answer[key]) for key in ("token_scores", "prompt_scores") if key in answer}


def ask_gateway(server, name):
    path, body = OPENAI_REQUESTS[name]
    response = call_gateway(server, path, body if "input" in body else {"max_tokens": 16} | body)
    return {"status": response.status, "body": _without_varying_keys(response.json())}


def ask_all(server, ask, names):
    """Sends the requests at once, so that they share batches."""
    with ThreadPoolExecutor(len(names)) as pool:
        return dict(zip(names, pool.map(lambda name: ask(server, name), names), strict=True))


def record_answers(server, path):
    """Writes the answers to all the requests as JSON, with a line for each."""
    answers = ask_all(server, ask_triton, TRITON_REQUESTS) | ask_all(server, ask_gateway, OPENAI_REQUESTS)
    lines = [f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _without_varying_keys(value):
    """Drops ids, times, seeds, fingerprints, cache hits and an error's wording. A chat's `message` object stays."""
    if isinstance(value, list):
        return list(map(_without_varying_keys, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _without_varying_keys(item)
        for key, item in value.items()
        if key not in _VARYING_KEYS or (key == "message" and isinstance(item, dict))
    }
