"""A server with three adapters and two slots, whose files are gone once it has started."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException

from steadylm.cli.chat import generate
from steadylm_client import Client
from tests.support.lora import peft_logits, write_lora_adapter
from tests.support.openai import HELLO, call_gateway
from tests.support.receipts import get_receipt, get_verdict
from tests.support.server import running_server
from tests.support.triton import WITH_LOGPROBS, Stream, get_response, tokens_and_logprobs
from tests.support.waiting import wait_until

NAMES = ("sql", "team/poems:v2", "third")
PROMPT = list(range(20, 40))
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: write_lora_adapter(folder / str(seed), tiny_model, seed, r=2 + seed) for seed, name in enumerate(NAMES)
    }


@pytest.fixture(scope="module")
def server(tiny_model, adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    flags = [f"--lora={name}={shutil.copytree(path, folder / path.name)}" for name, path in adapters.items()]
    flags += ["--served_model_name=base", "--max_loras=2", "--stream_interval=1", f"--trace_dir={folder}"]
    with running_server(tiny_model, *flags, "--kv_cache_max_tokens=8192") as server:
        shutil.rmtree(folder)
        yield server


def complete(client, model, max_tokens=8, **fields):
    return client.completions.create(model=model, prompt=PROMPT, max_tokens=max_tokens, logprobs=0, **GREEDY | fields)


def test_the_list_of_models_has_each_adapter(client):
    assert [(each.id, each.model_extra.get("parent")) for each in client.models.list()] == [
        ("base", None),
        *((name, "base") for name in NAMES),
    ]
    assert client.models.retrieve(NAMES[1]).id == NAMES[1]


@pytest.mark.parametrize("name", NAMES)
def test_a_completion_equals_pefts(client, tiny_model, adapters, name):
    completion = complete(client, name, extra_body={"ignore_eos": True, "detokenize": False})
    (choice,) = completion.choices
    expected = peft_logits(tiny_model, adapters[name], PROMPT, choice.token_ids).log_softmax(1).max(1)
    assert (completion.model, choice.token_ids) == (name, expected.indices.tolist())
    assert choice.logprobs.token_logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_every_way_in_reaches_the_adapter(server, client):
    texts = {}
    for name in ("base", "sql"):
        chat = client.chat.completions.create(model=name, messages=HELLO, max_tokens=8, **GREEDY)
        response = client.responses.create(model=name, input="Hello", max_output_tokens=8, **GREEDY)
        texts[name] = chat.choices[0].message.content
        assert (chat.model, response.model, response.output_text) == (name, name, texts[name])
    assert texts["base"] != texts["sql"]

    body = {"messages": HELLO, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    for naming, name in (({}, "base"), ({"lora_request": {"lora_name": "sql", "lora_int_id": 1}}, "sql")):
        assert (
            call_gateway(server, "/v1/chat/completions", body | naming).json()["choices"][0]["message"]["content"]
            == texts[name]
        )
    with Client(f"grpc://{server.grpc}") as ours:
        text = ours.generate(HELLO, adapter="sql", max_tokens=8, ignore_eos=True).text
    assert text.strip() == texts["sql"].strip()
    flags = [f"--url=grpc://{server.grpc}", "--adapter=sql", "--max-tokens=8", "--ignore-eos"]
    assert CliRunner().invoke(generate, ["--chat", "Hello", *flags]).stdout_bytes == f"{text}\n".encode()


def test_a_name_that_is_not_served_never_falls_back_to_the_base(server, client, adapters):
    with pytest.raises(openai.NotFoundError, match=r"did you mean sql\?") as error:
        complete(client, "sqll")
    assert (error.value.code, error.value.param) == ("model_not_found", "model")
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "stream": True},
        "/v1/responses": {"input": "Hi"},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }
    assert {
        call_gateway(server, path, body | {"model": str(adapters["sql"])}).status for path, body in bodies.items()
    } == {404}
    assert call_gateway(server, "/v1/models/other").status == 404
    with pytest.raises(InferenceServerException, match="adapter 'base2' is not served here"):
        get_response(server, text_input="Hi", adapter="base2")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"lora_request": {"lora_name": "other"}}, 404, "lora_request.lora_name 'other' is not served"),
        ({"lora_request": {"lora_name": "sql", "lora_path": "/a"}}, 400, "lora_request.lora_path cannot be honoured"),
        ({"lora_request": {"lora_name": "sql"}, "model": "third"}, 400, "give only one"),
    ],
)
def test_a_lora_request_may_only_name_what_is_served(server, fields, status, cause):
    refusal = call_gateway(server, "/v1/completions", {"prompt": "Hi"} | fields)
    assert (refusal.status, cause in refusal.text) == (status, True)


def test_more_adapters_than_slots_wait_and_keep_their_bits_and_are_counted(server, client):
    def bits(name):
        return complete(client, name, max_tokens=40).choices[0].logprobs.token_logprobs

    counter, names = f"steadylm_adapter_requests_total{{{NAMES[1]}}}", ("base", *NAMES)
    before, alone = server.metrics()[counter], list(map(bits, names))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(bits, 3 * names)) == 3 * alone
    wait_until(lambda: server.metrics()[counter] == before + 4)
    wait_until(lambda: re.search(r" request .* adapter=team/poems:v2$", server.log(), re.MULTILINE))


def test_each_batch_row_has_its_own_adapter(server):
    fields = {"max_tokens": np.full((2, 1), 6, np.int32), "input_ids": np.array([PROMPT, PROMPT], np.int32)}
    rows = get_response(server, "llm", adapter=np.array([["sql"], [""]], object), **fields)["output_ids"]
    alone = [
        get_response(server, "llm", adapter=name, input_ids=PROMPT, max_tokens=6)["output_ids"] for name in ("sql", "")
    ]
    assert rows.ravel().tolist() == np.concatenate(alone).ravel().tolist()


def test_a_stream_goes_on_in_a_new_engine_with_the_same_bits(server):
    fields = {
        "input_ids": PROMPT,
        "adapter": "third",
        "max_tokens": 600,
        "ignore_eos": True,
        "stream": True,
        **WITH_LOGPROBS,
    }
    engine, stream = server.find_process("steadylm.engine.process"), Stream(server, **fields)
    first = next(stream)
    engine.kill()
    assert tokens_and_logprobs([first, *stream]) == tokens_and_logprobs(Stream(server, **fields))
    assert "Starting another, for 1 live requests" in server.log()


def test_an_adapters_receipt_verifies_only_with_that_adapter(server):
    receipt = get_receipt(server, "/v1/completions", {"model": NAMES[0], "prompt": PROMPT, "max_tokens": 8, "seed": 1})
    assert get_verdict(server, receipt)["verified"]
    in_fingerprint, in_tokens, *_ = get_verdict(server, receipt, model=NAMES[1])["differences"]
    assert (in_fingerprint["part"], in_tokens["token_index"]) == ("adapter", 0)
