"""distilgpt2's real weights, through the real server."""

import re

import openai
import pytest

from steadylm.checkpoint.hub import open_checkpoint
from tests.support.server import running_server
from tests.support.transformers_comparison import TOLERANCE, compare_with_transformers


@pytest.fixture(scope="module")
def folder():
    return open_checkpoint("distilbert/distilgpt2", weights=True).folder


@pytest.fixture(scope="module")
def gpt2_server(folder):
    with running_server(folder, "--device=cpu", "--kv_cache_max_tokens=1024") as server:
        yield server


@pytest.mark.long
def test_completions_equal_transformers(gpt2_server, folder):
    result = compare_with_transformers(gpt2_server, folder, max_tokens=12)
    assert result.ours == result.theirs
    assert result.largest_difference < TOLERANCE


@pytest.mark.long
def test_a_chat_is_refused_for_want_of_a_template(gpt2_server):
    with (
        openai.OpenAI(base_url=gpt2_server.openai_url, api_key="none") as client,
        pytest.raises(openai.BadRequestError, match="the model has no chat template"),
    ):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.long
def test_the_log_shows_the_loading_as_plain_lines(gpt2_server):
    percents = re.findall(r"^Loading the weights \[[#-]{20}\] +(\d+)% of 328 MB$", gpt2_server.log(), re.MULTILINE)
    assert (percents[0], percents[-1], len(percents) > 2) == ("0", "100", True)
