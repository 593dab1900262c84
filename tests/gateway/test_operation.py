"""A server started as a trtllm-serve user would, with a key, whose model thinks and then calls a tool."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import openai
import pytest

from tests.support.models import write_scripted_model
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.reported_setups import SLOTS
from tests.support.server import Server, free_ports, running_server
from tests.support.waiting import wait_until

KEY = "sk-s3cret"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
SCRIPT = [
    "<think>",
    "Hm, ",
    "seven.",
    "</think>",
    "On it.",
    "<tool_call>",
    '{"name": "al',
    'arm", "arguments": {"ho',
    'ur": 7}}',
    "</tool_call>",
]
TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}\r\n{% endfor %}{% if opened %}<think>{% endif %}"
TOOLS = [{"type": "function", "function": {"name": "alarm", "parameters": {"type": "object"}}}]
GATEWAY = "steadylm.gateway.process"


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    model = write_scripted_model(folder / "model", SCRIPT)
    (folder / "chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    flags = [*SLOTS.with_tp_size(1).arguments(folder), "--stream_interval=1", "--chat_template", folder / "chat.jinja"]
    with running_server(model, *flags, "--served-model-name=mine", "--api-key", KEY) as server:
        yield server
        print(server.log())


@pytest.fixture
def client(reciter):
    with openai_client(reciter, api_key=KEY) as client:
        yield client


def test_each_unusable_part_of_the_set_up_is_named_once(reciter):
    for name in ("moe_config.backend", "guided_decoding_backend", "max_seq_len"):
        assert sum(name in line for line in reciter.log().splitlines()) == 1, name


def test_the_set_ups_statistics_are_honoured(reciter, client):
    client.completions.create(model="any", prompt="Hi", max_tokens=3)
    (*_, entry) = call_gateway(reciter, "/perf_metrics", **AUTHORIZED).json()
    line = (
        rf"iter = {entry['perf_metrics']['last_iter']}, .* num_scheduled_requests = 1, .* host_step_time = [\d.]+ms\n"
    )
    wait_until(lambda: re.search(line, reciter.log()))
    assert call_gateway(reciter, "/metrics", **AUTHORIZED).json()[0]["requestStats"]


@pytest.mark.parametrize("opened", [False, True], ids=["by-the-model", "by-the-template"])
def test_thoughts_text_and_a_call_are_told_apart(client, opened):
    fields = {
        "model": "any",
        "messages": HELLO,
        "tools": TOOLS,
        "extra_body": {"chat_template_kwargs": {"opened": opened}},
    }
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(
        **fields | {"tools": [{**TOOLS[0], "function": TOOLS[0]["function"] | {"strict": True}}]}
    ) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        (choice,) = answer.choices
        assert (answer.model, choice.finish_reason) == ("mine", "tool_calls")
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm, seven.", "On it.")
        assert [(each.function.name, each.function.arguments) for each in choice.message.tool_calls] == [
            ("alarm", '{"hour": 7}')
        ]


@pytest.mark.parametrize(("stop", "reason"), [("7", "stop"), ("}}", "stop"), ("}</tool", "tool_calls")])
def test_a_call_that_a_stop_has_cut_is_not_reported_as_made(client, stop, reason):
    answer = client.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, stop=stop)
    assert answer.choices[0].finish_reason == reason
    tools = [{"type": "function", "name": "alarm"}]
    made = client.responses.create(model="any", input="Hi", tools=tools, extra_body={"stop": stop}).output[-1]
    assert made.status == ("incomplete" if reason == "stop" else "completed")


def test_without_tools_a_call_is_only_text(client):
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        message = client.chat.completions.create(model="any", messages=HELLO, **fields).choices[0].message
        assert (message.tool_calls, '"alarm"' in message.content) == (None, True)


def test_a_response_has_an_item_for_each(client):
    tools = [{"type": "function", "name": "alarm", "parameters": None, "strict": False}]
    with client.responses.stream(model="any", input="Hi", tools=tools) as stream:
        thoughts, text, made = stream.get_final_response().output
    assert (thoughts.content[0].text, text.content[0].text, json.loads(made.arguments)) == (
        "Hm, seven.",
        "On it.",
        {"hour": 7},
    )


def test_formats_that_only_the_template_and_the_vocabulary_show_reach_the_gateway(tmp_path):
    call = ["<tool_call>", "<function=alarm>", "<parameter=hour>", "17</parameter>", "</function>", "</tool_call>"]
    model = write_scripted_model(tmp_path / "model", ["[THINK]", "Hmm.", "[/THINK]", *call])
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] |= "THINK" in token["content"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = (
        "{% for m in messages %}<turn>{{ m.content }}{% for c in m.tool_calls %}<tool_call>"
        "<function={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>{% endfor %}{% endfor %}"
    )
    (model / "chat_template.jinja").write_text(template)
    function = {"name": "alarm", "parameters": {"type": "object", "properties": {"hour": {"type": "string"}}}}
    with running_server(model) as server, openai_client(server) as client:
        tools = [{"type": "function", "function": function}]
        (choice,) = client.chat.completions.create(model="any", messages=HELLO, tools=tools).choices
    assert (choice.finish_reason, choice.message.reasoning_content, choice.message.content) == (
        "tool_calls",
        "Hmm.",
        None,
    )
    assert choice.message.tool_calls[0].function.arguments == '{"hour": "17"}'


def test_only_the_probes_need_no_key(reciter):
    with pytest.raises(openai.AuthenticationError), openai_client(reciter, api_key=KEY[:-1]) as stranger:
        stranger.models.list()
    paths = call_gateway(reciter, "/openapi.json", **AUTHORIZED).json()["paths"]
    for header in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer \xff"):
        open_paths = {path for path in paths if call_gateway(reciter, path, Authorization=header).status != 401}
        assert open_paths == {"/health", "/health_generate", "/version"}
    assert not any(KEY in " ".join(process.cmdline()) for process in reciter.processes()[1:])
    assert KEY not in reciter.log()


def test_a_gateway_that_dies_is_replaced_and_no_new_client_is_turned_away(reciter):
    gateway = reciter.find_process(GATEWAY)
    gateway.kill()
    wait_until(lambda: not gateway.is_running())
    assert call_gateway(reciter, "/health_generate").status == 200
    assert "The gateway ended with status -9" in reciter.log()


@contextlib.contextmanager
def gateway_alone(triton_address):
    """Runs a gateway on its own. Ctrl-C must end it with exit status 0."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "steadylm", "gateway", "--triton-url", triton_address, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        alone = Server(process, None, "", "", "", f"127.0.0.1:{port}")
        try:
            assert alone.openai_url in process.stdout.readline().decode()
            yield alone
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_a_gateway_given_tritons_http_port_says_so(reciter):
    with gateway_alone(reciter.http) as alone:
        assert "give its gRPC port" in call_gateway(alone, "/health").text


def test_a_gateway_alone_follows_its_triton(reciter):
    """This stops the server, so it comes last."""
    with gateway_alone(reciter.grpc) as alone:
        assert call_gateway(alone, "/v1/models").json()["data"][0]["id"] == "mine"
        assert call_gateway(alone, "/status").json()["model"] == "mine"
        assert "--triton-metrics-url" in call_gateway(alone, "/prometheus/metrics").text
        reciter.process.send_signal(signal.SIGTERM)
        assert reciter.process.wait(30) == 0
        stream = {"prompt": "x", "stream": True}
        for answer in (
            call_gateway(alone, "/health"),
            call_gateway(alone, "/health_generate"),
            call_gateway(alone, "/v1/completions", stream),
        ):
            assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
            assert answer.json()["error"]["type"] == "server_error"
