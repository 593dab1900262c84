"""Each API's `system_fingerprint` and `seed`, as real clients read them."""

import json

import anthropic
import pytest

from steadylm_client import Client
from tests.support.openai import HELLO, call_gateway, openai_client
from tests.support.receipts import COMPLETIONS

SAMPLED = {"max_tokens": 12, "ignore_eos": True}


def complete(server, **fields):
    """The seed, as JavaScript would parse it, and the texts."""
    response = json.loads(call_gateway(server, COMPLETIONS, SAMPLED | fields).text, parse_int=lambda n: int(float(n)))
    return response["seed"], [choice["text"] for choice in response["choices"]]


def test_every_api_and_chunk_has_the_one_fingerprint(tiny_server):
    found, options = [], {"model": "any", "extra_body": {"ignore_eos": True}}
    with openai_client(tiny_server) as client:
        for create, prompt in (
            (client.chat.completions.create, {"messages": HELLO}),
            (client.completions.create, {"prompt": "Hi"}),
        ):
            chunks = list(
                create(**prompt, **options, max_tokens=3, stream=True, stream_options={"include_usage": True})
            )
            found += [create(**prompt, **options, max_tokens=3), *chunks]
            assert isinstance(chunks[0].seed, int)
        found.append(client.responses.create(input="Hi", max_output_tokens=3, **options))
        events = client.responses.create(input="Hi", max_output_tokens=3, stream=True, **options)
        found += [event.response for event in events if hasattr(event, "response")]
    with anthropic.Anthropic(base_url=f"http://{tiny_server.gateway}", api_key="unused") as client:
        found.append(client.messages.create(messages=HELLO, max_tokens=3, **options))
        with client.messages.stream(messages=HELLO, max_tokens=3, **options) as stream:
            found.append(stream.get_final_message())
    for url in (f"grpc://{tiny_server.grpc}", f"http://{tiny_server.http}"):
        with Client(url) as client:
            asked = {"max_tokens": 3, "ignore_eos": True, "return_system_fingerprint": True}
            found += [client.generate("Hi", **asked), *client.stream("Hi", **asked)]
    (fingerprint,) = {each.system_fingerprint for each in found}
    assert fingerprint.startswith("fp_")


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "n": 2, **SAMPLED}, lambda response: response["choices"]),
        ("/v1/messages", {"messages": HELLO, **SAMPLED}, lambda response: response["content"]),
        (
            "/v1/responses",
            {"input": "Hi", "max_output_tokens": 12, "ignore_eos": True},
            lambda response: [item["content"] for item in response["output"]],
        ),
    ],
)
def test_a_drawn_seed_repeats_the_answer(tiny_server, path, body, answer):
    first, second = (call_gateway(tiny_server, path, body).json() for _ in range(2))
    assert first["seed"] != second["seed"]
    assert 0 <= first["seed"] < 2**53
    assert answer(call_gateway(tiny_server, path, body | {"seed": first["seed"]}).json()) == answer(first)


def test_a_repeated_prompt_gets_seeds_of_its_own_which_can_be_sent_back(tiny_server):
    seeds, texts = complete(tiny_server, prompt=["Hi", "Hi"])
    assert len(set(seeds)) == len(set(texts)) == 2
    assert complete(tiny_server, prompt=["Hi", "Hi"], seed=seeds) == (seeds, texts)
    refusal = call_gateway(tiny_server, COMPLETIONS, {"prompt": "Hi", "seed": seeds})
    assert (refusal.status, refusal.json()["error"]["param"]) == (400, "seed")


@pytest.mark.parametrize(("given", "shown"), [(0, 0), (-5, -5), (2**64 - 1, str(2**64 - 1))])
def test_a_given_seed_comes_back_in_a_form_that_javascript_keeps(tiny_server, given, shown):
    seed, texts = complete(tiny_server, prompt="Hi", seed=given)
    assert (seed, complete(tiny_server, prompt="Hi", seed=seed)[1]) == (shown, texts)


def test_greedy_responses_do_not_differ_in_their_seed(tiny_server):
    assert complete(tiny_server, prompt=["Hi", "Ho"], temperature=0)[0] == 0


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_the_client_gives_a_seed_that_repeats_the_answer(tiny_server, scheme):
    with Client(f"{scheme}://{getattr(tiny_server, scheme)}") as client:
        outputs = list(client.stream("Hi", temperature=1.0, return_seed=True, **SAMPLED))
        (seed,) = {output.seed for output in outputs}
        again = client.generate("Hi", temperature=1.0, seed=seed, return_seed=True, **SAMPLED)
        assert (again.seed, again.text) == (seed, "".join(output.text for output in outputs))
        assert client.generate("Hi", max_tokens=1).seed is None
