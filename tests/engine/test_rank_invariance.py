"""Every native architecture gives one rank's logits on several ranks, bit for bit, in every precision."""

from functools import cache

import pytest

from tests.engine.test_distributed import DP, PROMPT, WRITERS, named
from tests.support.architectures import ARCHITECTURES
from tests.support.engines import make_request
from tests.support.tensor_parallel import assert_same_bits, run_models_in_tp_group, run_with_logits_and_rounds

PRECISIONS = [{"quantization": "int4"}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}]
"""The first three have the int16 KV cache. `test_distributed.py` and `test_hybrid_ranks.py` run plain float32."""
LAYOUTS = [{"tp_size": 2}, {"tp_size": 3, "ep_size": 3}, {"tp_size": 2, "ep_size": 2, **DP}, {"tp_size": 3}]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """GPT-2's own three heads would not fit two ranks."""
    return cache(lambda name: {"model": str(WRITERS[name](tmp_path_factory.mktemp(name), num_attention_heads=6))})


def assert_like_one_rank(models, layout):
    alone, batch = make_request(PROMPT, max_tokens=3), [make_request(PROMPT[n::3], max_tokens=2) for n in range(3)]
    expected, results = (
        run_models_in_tp_group(models, run_with_logits_and_rounds, alone, batch, **each) for each in ({}, layout)
    )
    for model, (logits, outputs), (expected_logits, expected_outputs) in zip(models, results, expected, strict=True):
        assert_same_bits(logits, expected_logits, str(model))
        assert outputs == expected_outputs, model


def test_every_precision_gives_the_bits_of_one_rank(model_of):
    assert_like_one_rank([model_of("llama") | precision for precision in PRECISIONS], {"tp_size": 2})


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS, ids=named)
def test_every_architecture_gives_the_bits_of_one_rank(model_of, layout):
    """The precisions rotate, so that each architecture meets all of them and all layouts."""
    turns = enumerate(ARCHITECTURES, LAYOUTS.index(layout))
    assert_like_one_rank([model_of(name) | PRECISIONS[turn % len(PRECISIONS)] for turn, name in turns], layout)


def test_empty_shards_give_the_bits_of_one_rank(tmp_path):
    """Features are sharded in sixteens. So the second rank has no output column, and none of the MLP's features."""
    folder = WRITERS["llama-biases"](tmp_path, hidden_size=12, intermediate_size=16)
    assert_like_one_rank([{"model": str(folder)}, {"model": str(folder), "quantization": "int4"}], {"tp_size": 2})
