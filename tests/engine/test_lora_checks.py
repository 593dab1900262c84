"""A bad LoRA adapter is refused at start-up, and later changes to an adapter's files have no effect."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadylm.checkpoint.lora import open_lora_adapters, snapshot_lora_adapters
from steadylm.config.settings import Settings, parse_lora_setting
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.engines import run_requests
from tests.support.lora import load_with_lora, make_lora_request, write_lora_adapter
from tests.support.models import write_tiny_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    return write_lora_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def refusal(base, folder):
    with pytest.raises(SetupError, match=r"^The adapter mine cannot be served\. ") as error:
        load_with_lora(base, {"mine": folder}, kernels="reference")
    return str(error.value)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
    ],
)
def test_what_peft_can_write_and_we_lack_is_refused_by_name(tiny_model, tmp_path, config, cause):
    assert cause in refusal(tiny_model, write_lora_adapter(tmp_path, tiny_model, **config))


def test_an_adapter_of_routed_experts_is_refused(tmp_path):
    base = write_checkpoint(tmp_path / "base", **ARCHITECTURES["mixtral"])
    adapter = write_lora_adapter(tmp_path / "adapter", base, target_modules=[], target_parameters=["experts.down_proj"])
    assert "target_parameters" in refusal(base, adapter)


@pytest.mark.parametrize(
    ("other_base", "cause"),
    [
        ({"intermediate_size": 64}, "takes 66 features to 64, and this model's takes 66 to 101. It was made for"),
        ({"num_hidden_layers": 3}, "It adapts 'model.layers.2."),
    ],
)
def test_an_adapter_of_another_model_is_refused(tiny_model, tmp_path, other_base, cause):
    adapter = write_lora_adapter(tmp_path / "adapter", write_tiny_model(tmp_path / "base", **other_base))
    assert cause in refusal(tiny_model, adapter)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"r": 4}, "the rank 4, but its tensors are [5, "),
        ({"lora_alpha": "much"}, "must be a number, not 'much'"),
        ({"lora_alpha": float("nan")}, "must be a number, not nan"),
        ({"rank_pattern": {"(": 5}}, "rank_pattern must map regular expressions"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"next_years_variant": True}, "next_years_variant"),
    ],
)
def test_a_config_that_is_wrong_is_refused(tiny_model, folder, change, cause):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | change))
    assert cause in refusal(tiny_model, folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "lacks lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.full((5, 66), torch.nan)}, "NaN"),
        ({f"{QUERY}.lora_A.weight": torch.zeros(5, 66, dtype=torch.int8)}, "is I8"),
        ({"base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight": torch.zeros(5, 66)}, "experts.3"),
    ],
)
def test_tensors_that_are_wrong_are_refused(tiny_model, folder, change, cause):
    tensors = load_file(folder / WEIGHTS) | change
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)
    assert cause in refusal(tiny_model, folder)


def test_files_that_are_missing_damaged_or_pickled_are_named(tiny_model, folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9])
    assert "cut short" in refusal(tiny_model, folder)
    assert "is not a folder; give the folder that holds adapter_config.json" in refusal(tiny_model, folder / WEIGHTS)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert "adapter_model.bin is a pickle" in refusal(tiny_model, folder)
    assert "adapter_config.json cannot be read" in refusal(tiny_model, tiny_model)


def test_an_adapter_may_not_have_the_models_name(original):
    with pytest.raises(SetupError, match="the model's own name, mine"):
        open_lora_adapters(Settings(served_model_name="mine", lora=f"mine={original}"))


def test_an_engine_that_starts_after_the_files_have_changed_gives_the_same_bits(tiny_model, folder):
    def answer(adapters):
        engine = load_with_lora(tiny_model, adapters).build(Capacity(1, 32, 64, 8, 8))
        return run_requests(engine, make_lora_request("mine", range(5, 20)))[0]

    before, settings = answer({"mine": folder}), snapshot_lora_adapters(Settings(lora=f"mine={folder}"))
    write_lora_adapter(folder, tiny_model, seed=1)
    assert answer({"mine": folder}) != before
    shutil.rmtree(folder)
    assert answer(parse_lora_setting(settings.lora)) == before
    assert snapshot_lora_adapters(settings) == settings
