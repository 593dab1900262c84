"""`resumed_ids` from a client of Triton. tests/replicas has what the gateway does with it."""

import pytest
from tritonclient.utils import InferenceServerException

from tests.support.triton import WITH_LOGPROBS, Stream, tokens_and_logprobs

ASKED = {"text_input": "The quick brown fox", "max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 5}


def test_a_stream_goes_on_from_the_ids_that_it_is_given(tiny_server):
    ids, bits = tokens_and_logprobs(Stream(tiny_server, **ASKED, **WITH_LOGPROBS, stream=True))
    rest = Stream(tiny_server, **ASKED, **WITH_LOGPROBS, stream=True, resumed_ids=ids[:5], resumed_lengths=[5])
    assert tokens_and_logprobs(rest) == (ids[5:], bits[5:])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"resumed_ids": [5], "resumed_lengths": [1], "stream": False}, "need stream to be true"),
        ({"resumed_ids": [5]}, "resumed_ids needs resumed_lengths"),
        ({"resumed_ids": [5], "resumed_lengths": [1, 0]}, "resumed_lengths must have 1 items"),
        ({"resumed_ids": [5], "resumed_lengths": [2]}, "adds up to 2, and resumed_ids has 1"),
        ({"resumed_ids": [5] * 12, "resumed_lengths": [12]}, "resumed_lengths must be below 12"),
        ({"resumed_ids": [10**6], "resumed_lengths": [1]}, "resumed_ids must be from 0 to"),
        ({"resumed_lengths": [-1]}, "every sample has ended"),
        ({"resumed_ids": [3 + ord("!")], "resumed_lengths": [1], "stop_words": "!"}, "has the stop word '!'"),
        (
            {"resumed_ids": [3 + ord("!")], "resumed_lengths": [1], "ignore_eos": False}
            | {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]+"},
            "the grammar allows no further token",
        ),
    ],
)
def test_an_output_that_the_request_could_not_have_had_is_refused(tiny_server, fields, message):
    restarts = tiny_server.metrics()["steadylm_engine_restarts_total"]
    with pytest.raises(InferenceServerException, match=message):
        list(Stream(tiny_server, **ASKED | {"stream": True} | fields))
    assert tiny_server.metrics()["steadylm_engine_restarts_total"] == restarts
