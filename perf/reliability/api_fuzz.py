"""`python -m perf api_fuzz`: seeded mutations of agents' requests to the three chat APIs, on a real server.

A body that is made from the OpenAPI schema alone is nearly always refused at once. These start as valid tool loops, so
many reach the chat template, the grammar and the model.
"""

import copy
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from perf.reliability.tiny_model import write_tiny_model
from perf.serving.fairness import send
from tests.support.server import Server, running_server

Json = Any

SERVER_FLAGS = ("--reasoning_parser=think", "--kv_cache_max_tokens=16384")
_MAX_TOKENS = 12
_ODD_VALUES: list[Json] = [
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**64, 1e308, float("nan")),
    *("", " ", "\0", "</s>", "</think>", "<tool_call>", "{{ 1 }}", "🙂" * 40, "(", "{", "#", "a" * 300),
    *([], {}, [None], [[]], [{}], {"": {}}, {"type": None}, {"$ref": "#"}, {"not": {}}),
]
_SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "pattern": "^(?!x)[a-z]{1,3}$"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"day": {"oneOf": [{"enum": ["mon"]}, {"type": "integer", "minimum": 1}]}},
}
_TOOL = {"name": "tide", "description": "Tides.", "strict": True}
_CALL = {"name": "tide", "arguments": '{"port": "ayr"}'}
_TAG = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": _SCHEMA}, "end": "</f>"}

_CHAT = {
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Tide?", "name": "ann"},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "a", "type": "function", "function": _CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": "High."},
    ],
    "tools": [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}],
}
_CHAT_OPTIONS: list[Json] = [
    {"tool_choice": "required", "parallel_tool_calls": False},
    {"tool_choice": {"type": "function", "function": {"name": "tide"}}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    {"structural_tag": {"format": {"type": "triggered_tags", "triggers": ["<f"], "tags": [_TAG]}}},
    {"structured_outputs": {"grammar": 'root ::= "a"+'}},
    {"thinking_token_budget": 2, "enable_thinking": True, "include_reasoning": False},
    {"return_token_ids": True, "logprobs": True, "top_logprobs": 2, "n": 2},
    {"allowed_token_ids": [2, 100, 126], "bad_words": ["a"], "stop": ["b"], "prompt_logprobs": 1},
    {"continue_final_message": True, "add_generation_prompt": False, "documents": [{"text": "Low at six."}]},
    {"stream": True, "stream_options": {"include_usage": True}},
]
_RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", **_CALL},
        {"type": "function_call_output", "call_id": "a", "output": "High."},
        {"type": "custom_tool_call", "call_id": "b", "name": "note", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
    ],
    "tools": [
        {"type": "function", **_TOOL, "parameters": _SCHEMA},
        {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "regex", "definition": "x+"}},
        {"type": "namespace", "name": "sea", "description": "Sea.", "tools": [{"type": "function", "name": "wind"}]},
        {"type": "web_search"},
    ],
}
_RESPONSE_OPTIONS: list[Json] = [
    {"tool_choice": {"type": "custom", "name": "note"}},
    {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "tide"}]}},
    {"text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA, "strict": True}}},
    {"reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"]},
    {"store": False, "truncation": "auto", "metadata": {"a": "b"}, "top_logprobs": 1},
    {"previous_response_id": "the latest"},
    {"stream": True},
]
_MESSAGE = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Tide?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "ayr"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "No.", "is_error": True}]},
    ],
    "tools": [_TOOL | {"input_schema": _SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
}
_MESSAGE_OPTIONS: list[Json] = [
    {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    {"tool_choice": {"type": "tool", "name": "tide"}},
    {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}, "effort": "low"}},
    {"thinking": {"type": "enabled", "budget_tokens": 2}},
    {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
    {"stop_sequences": ["b"], "top_k": 5, "metadata": {"user_id": "ann"}},
    {"stream": True},
]
APIS: dict[str, tuple[Json, list[Json], str]] = {
    "/v1/chat/completions": (_CHAT, _CHAT_OPTIONS, "max_tokens"),
    "/v1/responses": (_RESPONSE, _RESPONSE_OPTIONS, "max_output_tokens"),
    "/v1/messages": (_MESSAGE, _MESSAGE_OPTIONS, "max_tokens"),
}
"""For each path: a valid body, groups of fields to add to it, and the field that keeps the output short."""


def fuzz(server: Server, path: str, seed: int) -> Iterator[int]:
    """Send one body after another, and yield each status. Raises AssertionError if the server fails."""
    rng, latest_id = random.Random(f"{seed} {path}"), ""
    base, options, limit = APIS[path]
    while True:
        body = {"model": "any", **base}
        for option in rng.sample(options, rng.randint(0, 3)):
            body |= option
        body = json.loads(json.dumps(body).replace("the latest", latest_id))
        for _ in range(rng.choice([0, 1, 1, 2, 4])):
            _mutate(body, rng)
        with send(server, path, body | {limit: _MAX_TOKENS}) as connection:
            response = connection.getresponse()
            status, text = response.status, response.read().decode()
        has_failed = status >= 500 or '"server_error"' in text or '"api_error"' in text
        assert not has_failed, f"{path} gave {status}: {text[-500:]}\nfor {json.dumps(body)}"
        if status == 200 and text.startswith("{"):
            latest_id = json.loads(text)["id"]
        yield status


def _mutate(body: Json, rng: random.Random) -> None:
    """Delete a value, or replace it by an odd one or by a copy of another."""
    places = list(_places(body))
    container, key = rng.choice(places)
    other_container, other_key = rng.choice(places)
    match rng.randrange(4):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(other_container[other_key])
        case _:
            container[key] = copy.deepcopy(rng.choice(_ODD_VALUES))


def _places(value: Json) -> Iterator[tuple[Json, Json]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--minutes", type=click.FloatRange(0, min_open=True), default=10.0, help="For each API, all at once.")
@click.option("--seed", default=0)
def main(minutes: float, seed: int) -> None:
    """Fuzz chat completions, Responses and Messages on a tiny model. Any 500, traceback or restart is a failure."""

    def run(path: str) -> Counter[int]:
        statuses, deadline_s = Counter[int](), time.monotonic() + 60 * minutes
        for status in fuzz(server, path, seed):
            statuses[status] += 1
            if time.monotonic() > deadline_s:
                break
        click.echo(f"{path}: {statuses.total()} requests, with the statuses {dict(sorted(statuses.items()))}")
        return statuses

    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(folder, max_seq_len=8192)
        with running_server(model, *SERVER_FLAGS) as server, ThreadPoolExecutor(len(APIS)) as threads:
            list(threads.map(run, APIS))
            if "Traceback" in server.log() or server.metrics()["steadylm_engine_restarts_total"]:
                raise click.ClickException(f"the server failed:\n{server.log()[-5000:]}")


if __name__ == "__main__":
    main()
