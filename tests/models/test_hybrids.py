"""The families with recurrent layers: their published layouts, adapters and quantized weights."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.checkpoint.lora import adapts_vision
from steadylm.config.settings import Settings, format_lora_setting
from steadylm.engine.builder import EngineBuilder
from steadylm.kernels.cpu.backend import CpuKernels
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.platform import KernelOptions
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.tensor_parallel import Shard, TPGroup
from steadylm.scheduler.capacity import Capacity
from steadylm.system.errors import SetupError
from tests.models.test_architectures import DEVICE
from tests.support.architectures import write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.hybrids import HYBRIDS, QUANTIZABLE, UNQUANTIZED_MODULES
from tests.support.lora import load_base_model, load_with_lora, make_lora_request, peft_logits, write_lora_adapter
from tests.support.quantized import write_quantized

PROMPT = list(range(5, 45))
UNCACHED = {"kv_cache_enable_block_reuse": False}


def new_engine(builder, token_budget):
    return builder.build(Capacity(2, token_budget, 64, 64, 4, groups=builder.kv_cache_groups))


def our_logits(folder):
    return run_with_logits(EngineFactory(folder).new(token_budget=32), make_request(PROMPT, max_tokens=3))


def first_logits(engines, prompt=PROMPT, token_budget=64):
    return run_with_logits(engines.new(token_budget=token_budget), make_request(prompt, max_tokens=1))[1][0]


def assert_equals_transformers(folder, theirs):
    tokens, logits = our_logits(folder)
    expected = theirs(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def edited_copy(source, folder, changes, removed=()):
    path = shutil.copytree(source, folder / "edited") / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(config | changes))
    return path.parent


PUBLISHED_SPELLINGS = {
    "qwen3-next": (
        {"full_attention_interval": 2, "rope_theta": 500, "partial_rotary_factor": 0.5, "rope_scaling": None},
        ("layer_types", "rope_parameters"),
    ),
    "lfm2": (
        {"full_attn_idxs": [1], "block_ff_dim": 101, "tie_embedding": False},
        ("layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"),
    ),
    "granite4": (
        {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"},
        ("time_step_limit",),
    ),
    "nemotron-h": (
        {"hybrid_override_pattern": "M*EM-", "time_step_limit": [0.0, math.inf], "auto_map": {"AutoConfig": "own.C"}},
        ("layers_block_type",),
    ),
}


@pytest.mark.parametrize("name", PUBLISHED_SPELLINGS)
def test_a_config_as_it_is_published_gives_the_logits_of_transformers(checkpoint_of, tmp_path, name):
    folder = edited_copy(checkpoint_of(name), tmp_path, *PUBLISHED_SPELLINGS[name])
    assert torch.equal(our_logits(folder)[1], our_logits(checkpoint_of(name))[1])
    assert_equals_transformers(folder, load_base_model(folder))


def test_a_time_step_limit_beyond_float32_is_no_limit(checkpoint_of, tmp_path):
    folder = edited_copy(checkpoint_of("nemotron-h"), tmp_path, {"time_step_limit": [0.0, 1e308]})
    assert torch.equal(our_logits(folder)[1], our_logits(checkpoint_of("nemotron-h"))[1])


@pytest.mark.parametrize("name", ["qwen3.5-moe", "lfm2-moe", "granite4", "nemotron-h"])
def test_transformers_own_tensor_names_give_the_same_bits(checkpoint_of, tmp_path, name):
    """`save_pretrained` writes the published names. A trainer that saves the state dict has stacked experts."""
    folder = shutil.copytree(checkpoint_of(name), tmp_path / "stacked")
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert tensors.keys() != load_file(folder / "model.safetensors").keys()
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    assert torch.equal(our_logits(folder)[1], our_logits(checkpoint_of(name))[1])


@pytest.mark.parametrize(
    ("name", "published", "saved"),
    [
        ("qwen3.5", "model.", "model.language_model.language_model.language_model."),
        ("nemotron-h", "backbone.embeddings.", "backbone.embedding."),
    ],
)
def test_names_that_older_transformers_gave_to_fine_tunes_are_read(checkpoint_of, tmp_path, name, published, saved):
    path = shutil.copytree(checkpoint_of(name), tmp_path / "renamed") / "model.safetensors"
    tensors = {key.replace(published, saved, 1): tensor.clone() for key, tensor in load_file(path).items()}
    assert any(key.startswith(saved) for key in tensors)
    save_file(tensors, path)
    assert torch.equal(our_logits(path.parent)[1], our_logits(checkpoint_of(name))[1])


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_model_without_its_lm_head_builds_as_an_embedding_model(checkpoint_of, tmp_path, name):
    AutoModel.from_pretrained(checkpoint_of(name)).save_pretrained(tmp_path)
    for path in checkpoint_of(name).glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    headers = read_headers([tmp_path / "model.safetensors"])
    assert not EngineBuilder.dry_run(Checkpoint.open(tmp_path), Settings(task="embed"), headers).skipped


@pytest.mark.parametrize(
    ("name", "projections"),
    [
        ("qwen3.5", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "v_proj", "up_proj"]),
        ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("lfm2", ["in_proj", "out_proj", "w1", "w2"]),
        ("granite4-dense-biases", ["in_proj", "input_linear", "output_linear", "k_proj"]),
        ("nemotron-h", ["in_proj", "o_proj"]),
    ],
)
def test_an_adapter_equals_pefts(checkpoint_of, tmp_path, name, projections):
    base = checkpoint_of(name)
    adapter = write_lora_adapter(tmp_path, base, target_modules=projections)
    engine = new_engine(load_with_lora(base, {"a": adapter}, **UNCACHED), token_budget=32)
    tokens, logits = run_with_logits(engine, make_lora_request("a", PROMPT, max_tokens=3))
    torch.testing.assert_close(logits, peft_logits(base, adapter, PROMPT, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("qwen3.5", "gptq-ordered"),
        ("qwen3-next", "deepseek-fp8"),
        ("lfm2", "compressed-nvfp4"),
        ("granite4", "compressed-fp8-channel"),
        ("nemotron-h", "modelopt-nvfp4"),
    ],
)
def test_a_quantized_checkpoint_stays_quantized_and_equals_its_dequantized_weights(tmp_path, name, scheme):
    plain = write_checkpoint(tmp_path / "plain", **QUANTIZABLE[name])
    folder, dequantized = write_quantized(plain, tmp_path, scheme, exclude=UNQUANTIZED_MODULES)
    assert_equals_transformers(folder, load_base_model(dequantized))
    headers = read_headers([folder / "model.safetensors"])
    assert torch.float32 not in EngineBuilder.dry_run(Checkpoint.open(folder), Settings(), headers).weight_counts


@pytest.mark.parametrize("name", HYBRIDS)
def test_weights_quantized_on_load_stay_near_and_keep_their_bits_in_chunks(checkpoint_of, name):
    builder = load_with_lora(checkpoint_of(name), {}, quantization="int8", **UNCACHED)
    whole, chunked = (
        run_with_logits(new_engine(builder, budget), make_request(PROMPT, max_tokens=1))[1][0] for budget in (64, 7)
    )
    exact = our_logits(checkpoint_of(name))[1][0]
    assert torch.equal(whole, chunked)
    assert 0 < (whole - exact).std() < 0.25 * exact.std()


@pytest.mark.parametrize("name", HYBRIDS)
def test_int4_on_load_follows_the_reference_and_keeps_its_bits_in_chunks(checkpoint_of, name):
    """The CPU also rounds activations and embeddings, which matters far less than rounding the weights."""
    engines = EngineFactory(checkpoint_of(name), CpuKernels(2, "int4"))
    whole, chunked = (first_logits(engines, PROMPT, budget) for budget in (64, 7))
    expected = first_logits(EngineFactory(checkpoint_of(name), ReferenceKernels(torch.device("cpu"), int4=True)))
    assert torch.equal(whole, chunked)
    assert (whole - expected).std() < 0.5 * (first_logits(EngineFactory(checkpoint_of(name))) - expected).std()


@pytest.mark.long
@pytest.mark.parametrize("name", HYBRIDS)
def test_the_gpu_kernels_take_bfloat16_activations_beside_the_float32_state(checkpoint_of, name):
    folder, kernels = checkpoint_of(name), CudaKernels(DEVICE, torch.bfloat16, KernelOptions(deterministic=True))
    logits, exact = (first_logits(EngineFactory(folder, each), PROMPT[:5]) for each in (kernels, None))
    assert (logits - exact).std() < 0.15 * exact.std()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"linear_num_key_heads": 4}, "6 recurrent heads cannot form 4 equal groups"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act is 'gelu'; its recurrent layers support only silu"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "layers of the type 'mamba'"),
        ("granite4", {"logits_scaling": 0}, "logits_scaling must be above 0"),
        ("granite4", {"time_step_limit": [2, 1]}, "time_step_limit must be a minimum and a maximum"),
        ("granite4", {"time_step_limit": [{}, "x", 3]}, "time_step_limit must be a minimum and a maximum"),
        ("nemotron-h", {"layers_block_type": None}, "needs layers_block_type or hybrid_override_pattern"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, r"layers of the type '\?'"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(checkpoint_of, tmp_path, name, changes, message):
    with pytest.raises(SetupError, match=message):
        EngineBuilder.dry_run(Checkpoint.open(edited_copy(checkpoint_of(name), tmp_path, changes)), Settings(), None)


def test_ranks_must_divide_the_recurrent_heads_unless_attention_is_data_parallel(checkpoint_of, tmp_path):
    checkpoint = Checkpoint.open(edited_copy(checkpoint_of("nemotron-h"), tmp_path, {"mamba_num_heads": 4}))
    with pytest.raises(SetupError, match="tp_size 3 does not divide the model's 4 recurrent heads"):
        EngineBuilder.dry_run(checkpoint, Settings(), None, TPGroup(0, 3))
    EngineBuilder.dry_run(checkpoint, Settings(), None, TPGroup(0, 3, attention_dp=True))


def test_a_fused_shard_lists_each_parts_rows_in_turn():
    keys, values = Shard(4, (range(2), range(2))), Shard(6, (range(2, 5),))
    assert Shard.concat([keys, values]).select(torch.arange(10)).tolist() == [0, 1, 0, 1, 6, 7, 8]
    assert Shard.concat([keys, values], blocks=2).select(torch.arange(10)).tolist() == [0, 1, 0, 1, 4, 7, 8]
    assert Shard.concat([Shard.of(4), Shard.of(6)]).is_whole


def test_an_adapter_is_known_to_adapt_the_vision_encoder(checkpoint_of, tmp_path):
    base = checkpoint_of("gemma3-multimodal")
    targets = {"both": ["q_proj"], "text": r".*language_model.*q_proj"}
    folders = {name: write_lora_adapter(tmp_path / name, base, target_modules=each) for name, each in targets.items()}
    settings = Settings(model=str(base), lora=format_lora_setting({name: str(each) for name, each in folders.items()}))
    assert [adapts_vision(name, settings) for name in targets] == [True, False]
