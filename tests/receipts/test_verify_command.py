"""`steadylm verify` on files as people save them."""

import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from steadylm.cli.verify import verify
from steadylm.config.settings import Settings
from steadylm.system.errors import SetupError
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.receipts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, run_verify, saved_response

LETTERS = {"seed": 2**60 + 1, "allowed_token_ids": [3 + ord(letter) for letter in "xyz"]}
BODY = {"messages": [{"role": "user", "content": "naïve\u2028你好"}], "max_tokens": 8, "logprobs": True, **LETTERS}
BODY |= {"return_token_ids": True}


@pytest.fixture(scope="module")
def response(shared_tiny_server):
    return json.loads(saved_response(shared_tiny_server, CHAT, BODY))


def batch_line(response, **fields):
    return json.dumps({"custom_id": "a", "response": {"status_code": 200, "body": response}, "error": None} | fields)


def pretty(value):
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"


FORMS = {
    "bare receipt": lambda response: json.dumps(response["receipt"]),
    "byte order mark": lambda response: pretty(response).encode("utf-8-sig"),
    "PowerShell": lambda response: pretty(response).encode("utf-16"),
    "joined files": lambda response: pretty(response["receipt"]).encode("utf-8-sig") * 2,
    "list": lambda response: pretty([response, response["receipt"]]),
    "batch output": lambda response: f"{batch_line(response)}\r\n\r\n{batch_line(response)}",
    "through JavaScript": lambda response: json.dumps(
        json.loads(json.dumps(response), parse_int=lambda n: int(float(n)))
    ),
}


@pytest.mark.parametrize("save", FORMS.values(), ids=FORMS)
def test_a_file_verifies_however_it_was_saved(tiny_server, tmp_path, response, save):
    status, output = run_verify(tiny_server, tmp_path, save(response))
    assert (status, "verified\n  8 tokens" in output) == (0, True), output


def test_what_openais_client_saves_verifies(tiny_server, tmp_path):
    options = {"model": "any", "messages": HELLO, "max_tokens": 5, "extra_body": {"return_receipt": True}}
    with openai_client(tiny_server) as client:
        saved = [client.chat.completions.create(**options), *client.chat.completions.create(**options, stream=True)]
    status, output = run_verify(tiny_server, tmp_path, "\n".join(each.model_dump_json() for each in saved))
    assert (status, output.splitlines()[-1]) == (0, "Of 2: 2 verified.")


def test_stdin_is_read_and_a_changed_token_is_named(tiny_server, response):
    changed = json.loads(json.dumps(response["receipt"]))
    changed["prompts"][0]["samples"][0]["token_ids"][3] = 3 + ord("q")
    arguments = [sys.executable, "-m", "steadylm", "verify", "-", "--url", tiny_server.openai_url]
    result = subprocess.run(
        arguments, input=f"{json.dumps(response)}\n{json.dumps(changed)}", capture_output=True, text=True
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "Of 2: 1 verified, 1 differs.")
    assert "line 2: differs\n  token 3 differs: the receipt has 'q' (id 116, logprob -" in result.stdout


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "key"),
    [
        (CHAT, {"messages": HELLO, "max_tokens": 5}, "content"),
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": 5}, "text"),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 5}, "text"),
        (MESSAGES, {"messages": HELLO, "max_tokens": 5}, "text"),
    ],
)
def test_an_edit_to_the_response_around_a_true_receipt_fails(tiny_server, tmp_path, path, body, key, stream):
    before, marker, after = saved_response(tiny_server, path, body | LETTERS | {"stream": stream}).partition(
        '"receipt":'
    )
    status, output = run_verify(tiny_server, tmp_path, before.replace(f'"{key}":"', f'"{key}":"No: ') + marker + after)
    assert (status, "line 1: differs" in output or "line 2: differs" in output) == (1, True), output


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda response: response.update(seed=5), "seed"),
        (lambda response: response.update(system_fingerprint="fp_other"), "system_fingerprint"),
        (lambda response: response["choices"][0]["logprobs"]["content"][0].update(logprob=-0.5), "logprobs"),
        (lambda response: response["choices"][0]["message"].update(reasoning_content="Hm"), "reasoning"),
        (lambda response: response["choices"][0]["logprobs"]["content"].pop(), "logprobs"),
        (lambda response: response["choices"][0]["token_ids"].pop(), "token_ids"),
        (lambda response: response["prompt_token_ids"].pop(), "prompt_token_ids"),
        (lambda response: response["choices"][0].update(finish_reason="stop"), "finish_reason"),
        (lambda response: response["choices"][0]["message"].update(content=None), "text"),
        (lambda response: response["choices"].clear(), "choices"),
        (lambda response: response["choices"].append(response["choices"][0] | {"index": 1}), "choices"),
    ],
)
def test_the_responses_other_fields_are_compared_too(tiny_server, tmp_path, response, edit, cause):
    edit(edited := json.loads(json.dumps(response)))
    status, output = run_verify(tiny_server, tmp_path, json.dumps(edited))
    assert (status, f"the response's {cause}" in output) == (1, True), output


def test_a_false_answer_cannot_hide_beside_the_true_one(tiny_server, tmp_path, response):
    other = json.loads(saved_response(tiny_server, RESPONSES, {"input": "Hi", "max_output_tokens": 5} | LETTERS))
    false_output = [{"type": "message", "content": [{"text": "No."}]}]
    choice = response["choices"][0]
    text = choice["message"]["content"]
    head, tail = (choice | {"message": {"content": part}, "logprobs": None} for part in (text[:3], text[3:]))
    edited = [
        other | {"output": false_output, "choices": []},
        other | {"output": false_output, "response": other},
        other | {"output": [{"type": "reasoning", "summary": [{"text": "No."}]}, *other["output"]]},
        other | {"output_text": "No."},
        response | {"choices": [tail | {"text": text[:3]}]},
        response | {"choices": [head, tail]},
    ]
    status, output = run_verify(tiny_server, tmp_path, json.dumps([other, *edited]))
    assert (status, output.splitlines()[-1]) == (1, "Of 7: 1 verified, 6 differs."), output


def edited_message(response, **fields):
    return edited_choice(response, message=response["choices"][0]["message"] | fields)


def edited_choice(response, **fields):
    return response | {"choices": [response["choices"][0] | fields]}


def masked_logprobs(response):
    entries = response["choices"][0]["logprobs"]["content"]
    logprobs = {"content": [{"logprob": -0.5}], "token_logprobs": [each["logprob"] for each in entries]}
    return edited_choice(response, logprobs=logprobs)


FORGERIES = {
    "as an event that is skipped": lambda true: edited_message(true, content="No.") | {"type": "message_stop"},
    "as a batch's line": lambda true: edited_message(true, content="No.") | json.loads(batch_line(true)),
    "seed beside a message": lambda true: true | {"seed": 5, "message": {"a": 1}},
    "logprobs of two formats": masked_logprobs,
    "custom call": lambda true: edited_message(true, tool_calls=[{"type": "custom", "function": None}]),
    "nameless call": lambda true: edited_message(true, tool_calls=[{"function": {"arguments": "{}"}}]),
    "role": lambda true: edited_message(true, role="user"),
    "no finish reason": lambda true: edited_choice(true, finish_reason=None),
}


@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_no_added_key_hides_an_edit(tiny_server, tmp_path, response, forge):
    status, output = run_verify(tiny_server, tmp_path, f"{json.dumps(response)}\n{json.dumps(forge(response))}")
    assert (status, output.splitlines()[-1].startswith("Of 2: 1 verified, 1 ")) == (1, True), output


CALLED = {"type": "function", "name": "alarm", "parameters": {"type": "object", "properties": {}}, "strict": True}


@pytest.mark.parametrize(
    ("body", "true_text", "count"),
    [
        ({"allowed_token_ids": [3 + ord("x")], "max_output_tokens": 1}, '"x"', 4),
        ({"tools": [CALLED], "tool_choice": CALLED, "max_output_tokens": 60, "seed": 1}, '"alarm"', 3),
    ],
)
def test_each_event_of_a_responses_stream_is_compared(tiny_server, tmp_path, body, true_text, count):
    saved = saved_response(tiny_server, RESPONSES, body | {"input": "Hi", "stream": True})
    events = [line for line in saved.splitlines() if line.startswith("data:")][2:-1]  # the others have the response
    places = [index for index, event in enumerate(events) if true_text in event]
    assert len(places) == count
    for place in places:
        edited = saved.replace(events[place], events[place].replace(true_text, '"no"'))
        status, output = run_verify(tiny_server, tmp_path, edited)
        assert (status, "differs\n  the response" in output) == (1, True), output


def test_a_responses_stream_without_its_text_deltas_fails(tiny_server, tmp_path):
    saved = saved_response(tiny_server, RESPONSES, LETTERS | {"input": "Hi", "max_output_tokens": 3, "stream": True})
    kept = [line for line in saved.splitlines() if "response.output_text.delta" not in line]
    status, output = run_verify(tiny_server, tmp_path, "\n".join(kept))
    assert (status, "do not add up to its text" in output) == (1, True), output


def test_a_line_that_cannot_be_checked_fails_the_file_but_not_its_other_lines(tiny_server, tmp_path, response):
    plain = call_gateway(tiny_server, CHAT, BODY).json()
    of_an_adapter = response["receipt"] | {"inputs": {"adapter": "\x1b[2J"}}
    lines = [
        batch_line(plain),
        batch_line(None, error={"code": "x"}),
        "7",
        json.dumps(of_an_adapter),
        batch_line(response),
    ]
    status, output = run_verify(tiny_server, tmp_path, "\n".join(lines))
    assert (status, output.splitlines()[-1]) == (1, "Of 5: 4 not checked, 1 verified.")
    assert "return_receipt" in output
    assert "is not served here" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("", "it is empty"),
        ('{}\n{"receipt": ', "not valid JSON at line 2"),
        ('{"text": "a", "text": "b"}', "the key 'text' twice"),
        ('{"object": "steadylm.receipt", "version": 9}', "has the version 9"),
        ('{"error": {"message": "n is too large"}}', "the error 'n is too large'"),
        (b'{"text": "caf\xe9"}', "neither UTF-8 nor UTF-16"),
        (b"\x1f\x8b\x08", "is compressed"),
    ],
)
def test_a_file_without_a_readable_receipt_is_refused_with_the_cause(tiny_server, tmp_path, contents, cause):
    with pytest.raises(SetupError, match=cause):
        run_verify(tiny_server, tmp_path, contents)


def test_a_setting_is_refused_for_a_running_server_and_so_is_a_port_of_triton(tiny_server, tmp_path, response):
    assert run_verify(tiny_server, tmp_path, json.dumps(response), "--dtype=bfloat16")[0] == click.UsageError.exit_code
    with pytest.raises(SetupError, match="needs the gateway's"):
        run_verify(tiny_server, tmp_path, json.dumps(response), "--url", tiny_server.http)


def test_a_receipt_gives_a_private_server_settings_but_never_a_path(tmp_path, response, monkeypatch):
    started = []

    def start(settings, show):
        started.append(settings)
        raise SetupError("enough")

    monkeypatch.setattr("steadylm.offline.private_server.PrivateServer", start)
    paths = ("model", "revision", "tokenizer", "chat_template", "tile_table", "speculative_model", "lora_update_dir")
    parts = response["receipt"]["fingerprint_parts"] | dict.fromkeys(paths, "absent") | {"lora": "a=absent"}
    parts |= {"kv_cache_dtype": "fp8", "quantization": "int8", "tp_size": "64"}
    (path := tmp_path / "receipt.json").write_text(json.dumps(response["receipt"] | {"fingerprint_parts": parts}))
    CliRunner().invoke(verify, [str(path), "mine", "--quantization=int4"])
    (settings,) = started
    assert (settings.model, settings.kv_cache_dtype, settings.quantization) == ("mine", "fp8", "int4")
    for name in (*paths[1:], "lora", "tp_size"):
        assert getattr(settings, name) == getattr(Settings, name)
