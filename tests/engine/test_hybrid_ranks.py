"""Recurrent layers on several ranks, in real processes."""

import pytest

from tests.engine.test_distributed import (
    ALL_REDUCE,
    DP,
    PROMPT,
    assert_adapter_like_one_rank,
    assert_like_one_rank,
    named,
)
from tests.support.architectures import write_checkpoint
from tests.support.engines import make_request
from tests.support.hybrids import HYBRID_VARIANTS, HYBRIDS, QUANTIZABLE, UNQUANTIZED_MODULES
from tests.support.lora import write_lora_adapter
from tests.support.quantized import write_quantized
from tests.support.tensor_parallel import run_in_tp_group, run_rounds

pytestmark = pytest.mark.long
CONFIGS = HYBRIDS | HYBRID_VARIANTS


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5-moe", {"tp_size": 2, "ep_size": 2}),  # the ranks share the second of three key heads
        ("lfm2-moe", {"tp_size": 2}),
        ("granite4", {"tp_size": 2}),  # the norm's one group spans the ranks
        ("granite4", {"tp_size": 2, **ALL_REDUCE}),
        ("nemotron-h-latent-moe", {"tp_size": 3, "ep_size": 3, **ALL_REDUCE}),
        ("qwen3.5-moe", {"tp_size": 2, **ALL_REDUCE}),
        ("granite4-dense-biases", {"tp_size": 3}),  # each rank has a whole group
        ("nemotron-h-latent-moe", {"tp_size": 3}),  # the second rank has a head of each group
    ],
    ids=named,
)
def test_logits_and_greedy_tokens_equal_those_of_one_rank(tmp_path, name, layout):
    assert_like_one_rank(write_checkpoint(tmp_path, **CONFIGS[name]), PROMPT, **layout)


def test_a_quantized_checkpoint_equals_one_rank(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", **QUANTIZABLE["qwen3.5"])
    folder, _ = write_quantized(plain, tmp_path, "gptq-ordered", exclude=UNQUANTIZED_MODULES)
    assert_like_one_rank(folder, PROMPT, tp_size=2)


@pytest.mark.parametrize("layout", [{"tp_size": 3}, {"tp_size": 2, **DP}], ids=named)
def test_an_adapter_on_interleaved_projections_equals_pefts(tmp_path, layout):
    folder = write_checkpoint(tmp_path / "base", **CONFIGS["qwen3-next"])
    adapter = write_lora_adapter(tmp_path / "a", folder, target_modules=["in_proj_qkvz", "in_proj_ba", "out_proj"])
    assert_adapter_like_one_rank(folder, adapter, **layout)


@pytest.mark.parametrize("layout", [{}, DP], ids=["tensor parallel", "DP attention"])
def test_answers_keep_their_bits_in_a_batch_from_snapshots_and_with_drafts(tmp_path, layout):
    folder, settings = write_checkpoint(tmp_path, **CONFIGS["granite4"]), {"tp_size": 2, **layout}

    def requests():
        return [make_request([*range(5, 30), *[7, 8] * own], max_tokens=20) for own in (1, 4, 9)]

    uncached = {"kv_cache_enable_block_reuse": False}
    alone, _ = run_in_tp_group(folder, run_rounds, None, *([each] for each in requests()), **uncached)
    loaded = {"max_num_tokens": 13, "speculative_decoding_type": "NGram"}
    together, _ = run_in_tp_group(folder, run_rounds, None, requests(), requests(), **settings, **loaded)
    assert together == alone * 2
