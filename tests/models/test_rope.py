"""The RoPE tables of partial, proportional and multimodal RoPE, against transformers' rotary modules."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Gemma4TextConfig, Glm4MoeConfig, Qwen3_5TextConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRotaryEmbedding
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeRotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

from steadylm.models.rope import mrope_axes, mrope_rows, rope_parameters, rope_table, rotary_dim
from steadylm.system.errors import SetupError

POSITIONS = 300


def table_for(config, head_size, layer_type="full_attention"):
    rope = rope_parameters(config, layer_type)
    return rope_table(rope, rotary_dim(rope, head_size), POSITIONS)


def as_rows(cos, sin):
    """transformers repeats each frequency in both halves."""
    return torch.cat([each[0].chunk(2, -1)[0] for each in (cos, sin)], -1)


@pytest.mark.parametrize(
    "scaling", [None, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}], ids=str
)
def test_partial_rope_follows_a_factor_at_the_top_of_the_config(scaling):
    config = {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_scaling": scaling, "max_position_embeddings": 256}
    table = table_for(config, 128)
    theirs = Glm4MoeRotaryEmbedding(Glm4MoeConfig(head_dim=128, **config))
    assert_close(table, as_rows(*theirs(torch.ones(1), torch.arange(POSITIONS)[None])), rtol=0, atol=1e-4)


def test_proportional_rope_spans_the_head_and_turns_a_quarter_of_its_pairs():
    config = Gemma4TextConfig()
    theirs = Gemma4TextRotaryEmbedding(config)(torch.ones(1), torch.arange(POSITIONS)[None], "full_attention")
    table = table_for({"rope_parameters": config.rope_parameters}, 512)
    assert_close(table, as_rows(*theirs))
    assert table[1, 256:].count_nonzero() == 64


@pytest.mark.parametrize("sections", [[11, 11, 10], [20, 4, 8]], ids=str)
def test_mrope_gives_each_frequency_the_position_of_its_axis(sections):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": sections}
    positions = torch.randint(POSITIONS, (50, 3), generator=torch.Generator().manual_seed(0))
    rows = mrope_rows(table_for({"rope_parameters": rope}, 256), mrope_axes(rope, 64), positions)
    theirs = Qwen3_5TextRotaryEmbedding(Qwen3_5TextConfig(head_dim=256, rope_parameters=rope))
    assert_close(rows, as_rows(*theirs(torch.ones(1), positions.T[:, None])))


@pytest.mark.parametrize("factor", [0.01, 0.3, 1.5, -1, "half"])
def test_a_factor_that_rotates_no_whole_pairs_of_the_head_is_refused(factor):
    with pytest.raises(SetupError, match="partial_rotary_factor"):
        table_for({"partial_rotary_factor": factor, "rope_theta": 1e4}, 10)


@pytest.mark.parametrize("sections", [None, [8, 8], [8, 8, "8"]], ids=str)
def test_bad_mrope_sections_are_refused(sections):
    with pytest.raises(SetupError, match="mrope_section"):
        mrope_axes({"mrope_section": sections}, 48)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("factor", [1e-9, 1e-60])
def test_angles_beyond_the_limit_are_refused_by_a_dry_run_too(device, factor):
    with pytest.raises(SetupError, match="RoPE parameters do not suit"):
        rope_table({"rope_type": "linear", "rope_theta": 1e4, "factor": factor}, 8, POSITIONS, torch.device(device))


def test_llama3_scaling_with_equal_factors_blends_nothing():
    plain = {"rope_type": "default", "rope_theta": 1e4, "factor": 8, "original_max_position_embeddings": 64}
    table = rope_table(plain | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 1}, 8, POSITIONS)
    fast, slow = rope_table(plain, 8, POSITIONS), rope_table(plain | {"rope_type": "linear"}, 8, POSITIONS)
    assert torch.equal(table, torch.where(torch.tensor([True, True, False, False] * 2), fast, slow))
