"""What a client of Triton needs to check an answer later: its seed, its fingerprint, and a replay."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.triton import (
    WITH_LOGPROBS,
    Stream,
    concatenate,
    generate,
    get_response,
    infer,
    text_of,
    tokens_and_logprobs,
)

ASKED = {"text_input": "The quick brown fox", "max_tokens": 60, "ignore_eos": True, "temperature": 1, **WITH_LOGPROBS}
SEEDED = ASKED | {"seed": 5}
IDENTIFIED = {"return_seed": True, "return_system_fingerprint": True}


def as_lists(response):
    return {name: array.tolist() for name, array in response.items()}


def claim_of(response):
    return concatenate([response], "output_ids") + response.get("end_token_id", np.empty(0)).ravel().tolist()


def test_the_seed_that_the_server_drew_survives_json_and_repeats_the_answer(tiny_server):
    first = generate(tiny_server, **ASKED, **IDENTIFIED)
    assert float(first["used_seed"]) == first["used_seed"] < 2**53
    assert generate(tiny_server, **ASKED, **IDENTIFIED, seed=first["used_seed"]) == first


def test_seed_and_fingerprint_come_once_for_each_sample_and_only_on_request(tiny_server):
    asked = ASKED | {"seed": 2**64 - 1, "num_return_sequences": 2}
    responses = list(Stream(tiny_server, **asked, **IDENTIFIED, stream=True))
    samples = concatenate(responses, "sequence_index")
    firsts = [each for each in responses if "used_seed" in each or "system_fingerprint" in each]
    assert [id(each) for each in firsts] == [id(responses[at]) for at in sorted(map(samples.index, (0, 1)))]
    assert concatenate(firsts, "used_seed") == [2**64 - 1] * 2

    described = json.loads(get_response(tiny_server, "llm", describe=True)["description"].item())
    assert concatenate(firsts, "system_fingerprint") == [described["system_fingerprint"].encode()] * 2
    whole = infer(tiny_server, **asked, **IDENTIFIED)
    assert whole.as_numpy("used_seed").tolist() == [[2**64 - 1] * 2]
    assert whole.as_numpy("system_fingerprint").tolist() == concatenate(firsts, "system_fingerprint")
    assert not {"used_seed", "system_fingerprint"} & get_response(tiny_server, **asked).keys()


def test_a_resumed_stream_gives_its_seed_and_fingerprint_too(tiny_server):
    first, *_ = Stream(tiny_server, **SEEDED, **IDENTIFIED, stream=True, resumed_ids=[9], resumed_lengths=[1])
    assert first["used_seed"].item() == 5
    assert first["system_fingerprint"].item()


def test_a_true_claim_gets_the_original_response_however_that_ended(tiny_server):
    plain = get_response(tiny_server, **SEEDED)
    text, ids = text_of(plain), claim_of(plain)
    stop = next(text[at : at + 2] for at in range(20, len(text)) if text[at : at + 2].isascii())
    grammar = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": '{"enum": ["one", "two", 3]}'}
    endings = [
        ({"return_prompt_scores": True}, "length"),
        ({"stop_words": [stop]}, "stop"),
        ({"stop_token_ids": [ids[45]], "min_tokens": 2}, "stop"),
        ({"bad_words": [stop], "frequency_penalty": 0.5, "top_p": 0.9}, "length"),
        (grammar | {"ignore_eos": False}, "stop"),
    ]
    everything = {"return_token_ids": True, "return_stop_reason": True, "return_token_scores": True} | IDENTIFIED
    for fields, finish_reason in endings:
        asked = SEEDED | everything | {"num_top_tokens": 2} | fields
        original = get_response(tiny_server, **asked)
        assert original["finish_reason"].item().decode() == finish_reason
        assert as_lists(get_response(tiny_server, **asked, replay_ids=claim_of(original))) == as_lists(original)


@pytest.mark.parametrize("stream", [False, True])
def test_a_false_claim_ends_with_the_true_token(tiny_server, stream):
    ids, bits = tokens_and_logprobs([get_response(tiny_server, **SEEDED)])
    responses = list(Stream(tiny_server, **SEEDED, stream=stream, replay_ids=[*ids[:41], ids[41] ^ 1, *ids[42:]]))
    assert tokens_and_logprobs(responses) == (ids[:42], bits[:42])
    assert responses[-1]["finish_reason"].item() == b"length"


def test_the_padded_samples_of_a_response_replay_as_batch_rows(tiny_server):
    original = get_response(tiny_server, **SEEDED, num_return_sequences=3)
    claims = original["output_ids"][0].copy()
    claims[1, 7:] = -1
    rows = {
        "text_input": np.array([[SEEDED["text_input"]]] * 3, object),
        "temperature": np.ones((3, 1), np.float32),
        "seed": np.full((3, 1), 5, np.uint64),
        "ignore_eos": np.ones((3, 1), bool),
        "return_output_ids": np.ones((3, 1), bool),
        "replay_sample_index": np.arange(3, dtype=np.int32)[:, None],
    }
    assert get_response(tiny_server, **rows, replay_ids=claims)["output_ids"][:, 0].tolist() == claims.tolist()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"replay_ids": [10**6]}, "replay_ids must be from 0 to"),
        ({"replay_ids": [5, -1, 6]}, "replay_ids has -1 at index 1"),
        ({"replay_ids": [-1]}, "replay_ids has only padding"),
        ({"replay_ids": [5] * 1024, "max_tokens": 2000}, "replay_ids has 1024 tokens; the limit is"),
        ({"replay_sample_index": 1}, "replay_sample_index needs replay_ids"),
        ({"replay_ids": [5], "replay_sample_index": 128}, "replay_sample_index must be from 0 to 127"),
        ({"replay_ids": [5], "num_return_sequences": 2}, "num_return_sequences must be 1 with replay_ids"),
        ({"replay_ids": [5], "beam_width": 2}, "replay_ids cannot go with a beam search"),
        ({"replay_ids": [5, 6], "resumed_ids": [5], "resumed_lengths": [1]}, "cannot go with resumed_ids"),
        ({"replay_ids": [5], "temperature": 0.5}, "seed is needed with replay_ids"),
    ],
)
def test_a_claim_that_cannot_be_replayed_is_refused(tiny_server, fields, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARG.*{message}"):
        get_response(tiny_server, text_input="The quick brown fox", **fields)
