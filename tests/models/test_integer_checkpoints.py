"""AWQ, GPTQ and compressed-tensors' integer checkpoints."""

import json
import re
import shutil
import sys
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint, read_headers
from steadylm.checkpoint.quantization import parse_quant_config
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.devices import choose_kernels
from steadylm.kernels.integer_formats import INT4_GROUP_UNIT
from steadylm.kernels.weights import QuantizedWeight, dequantize
from steadylm.models.architectures import load_model
from steadylm.models.layers.linear import shard_weight
from steadylm.models.loader import NAME_ONLY, WeightLoader
from steadylm.models.tensor_parallel import Shard, TPGroup
from steadylm.system.errors import SetupError
from tests.models.test_architectures import KERNELS
from tests.models.test_loader import edit_config, edit_tensors
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.engines import EngineFactory, make_request, run_requests, run_with_logits
from tests.support.quantized import NEVER, write_quantized
from tests.support.quantized_integers import INT4_SIZES, INTEGER_SCHEMES

DOWN, DOWN_SHAPE = "model.layers.0.mlp.down_proj", (128, 192)
SIZES = INT4_SIZES | {"num_attention_heads": 4, "initializer_range": 0.1}
MOE = {"moe_intermediate_size": 128, "num_experts": 4}


@pytest.fixture(scope="module")
def floats_of(tmp_path_factory):
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "deepseek-v3":
            sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 16, "v_head_dim": 32}
            return write_deepseek(folder, heads=2, hidden_size=128, initializer_range=0.1, **sizes)
        return write_checkpoint(folder, **ARCHITECTURES[name] | SIZES | (MOE if name == "qwen3-moe" else {}))

    return cache(write)


@pytest.fixture(scope="module")
def quantized(floats_of, tmp_path_factory):
    """A function from a scheme and an architecture to a checkpoint, which no test may change."""
    return cache(
        lambda scheme, name="qwen3-moe": write_quantized(floats_of(name), tmp_path_factory.mktemp(scheme), scheme)
    )


@pytest.fixture
def copy_of(quantized, tmp_path):
    return lambda scheme: shutil.copytree(quantized(scheme).folder, tmp_path / "model")


def read_down(folder):
    return WeightLoader.from_checkpoint(Checkpoint.open(folder)).read_matrix(DOWN, *DOWN_SHAPE)


def assert_reads_as(folder, dequantized):
    assert torch.equal(dequantize(read_down(folder)), load_file(dequantized / "model.safetensors")[f"{DOWN}.weight"])


def dry_run(folder, *tp_group):
    checkpoint = Checkpoint.open(folder)
    return EngineBuilder.dry_run(checkpoint, Settings(), read_headers(checkpoint.weight_files()), *tp_group)


def assert_equals_transformers(folder, dequantized, kernels="cpu"):
    prompt, engines = list(range(5, 12)), EngineFactory(folder, KERNELS[kernels]())
    tokens, logits = run_with_logits(engines.new(), make_request(prompt, max_tokens=2))
    theirs = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scheme", "name", "kernels"),
    [
        *((scheme, "qwen3-moe", "cpu") for scheme in INTEGER_SCHEMES),
        *((scheme, "deepseek-v3", "cpu") for scheme in ("awq", "w4a16-ordered", "w8a8-dynamic")),
        ("awq", "qwen2", "cpu"),
        ("w4a16", "gemma3", "cpu"),
        ("gptq-ordered", "mixtral", "reference"),
        pytest.param("gptq-ordered", "qwen3-moe", "triton", marks=pytest.mark.long),
    ],
)
def test_a_checkpoint_equals_its_dequantized_weights_in_transformers(quantized, scheme, name, kernels):
    assert_equals_transformers(*quantized(scheme, name), kernels)


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_with_activation_order_an_answer_keeps_its_bits_in_a_batch(quantized, quantization):
    checkpoint = Checkpoint.open(quantized("gptq-ordered").folder)
    engines = EngineFactory(
        checkpoint.folder, choose_kernels(checkpoint, Settings(device="cpu", quantization=quantization))
    )

    def requests():
        return [make_request(range(5, 5 + length), max_tokens=6, seed=1, temperature=1) for length in (1, 9, 40)]

    alone = [run_requests(engines.new(), each)[0][0] for each in requests()]
    assert run_requests(engines.new(token_budget=13), *requests())[0] == alone


def test_a_quantized_router_and_lm_head_are_used_though_the_config_ties_the_head(floats_of, tmp_path):
    never = set(NEVER) - {"*lm_head", "*.gate"}
    folder, dequantized = write_quantized(floats_of("qwen3-moe"), tmp_path, "gptq-ordered", never=never)
    edit_config(folder, tie_word_embeddings=True)
    assert_equals_transformers(folder, dequantized)


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
def test_a_matrix_and_its_shards_stay_packed_and_are_exactly_the_dequantized_weights(quantized, scheme):
    folder, dequantized = quantized(scheme)
    whole, expected = read_down(folder), load_file(dequantized / "model.safetensors")[f"{DOWN}.weight"]
    rows = Shard(128, (range(8, 24), range(8, 24), range(40, 43)))
    for columns in (range(192), range(96), range(96, 192), range(32, 64), range(32, 160)):
        shard = shard_weight(whole, rows, Shard(192, (columns,)))
        assert isinstance(shard, QuantizedWeight)
        assert shard.group_size % INT4_GROUP_UNIT == 0
        assert shard.group_scales.shape == (rows.size, -(-shard.shape[1] // shard.group_size))
        assert torch.equal(dequantize(shard), rows.select(expected)[:, columns])


@pytest.mark.parametrize("scheme", ["awq", "gptq-ordered"])
def test_a_large_matrix_is_unpacked_in_parts(tmp_path, scheme):
    quantize, declare = INTEGER_SCHEMES[scheme]
    stored, expected = quantize(torch.randn(296, 1088, generator=torch.Generator().manual_seed(0)), None)
    save_file({f"m.{name}": each.contiguous() for name, each in stored.items()}, path := tmp_path / "m.safetensors")
    weights = WeightLoader(read_headers([path]), parse_quant_config(declare(None, [])["config.json"], None))
    assert torch.equal(dequantize(weights.read_matrix("m", 296, 1088)), expected)


@pytest.mark.parametrize("scheme", ["awq", "gptq-ordered", "w4a16-ordered", "w8a16", "w8a8-static"])
def test_the_dry_run_counts_packed_weights_without_torchs_compiler_and_needs_only_names(quantized, scheme):
    folder, files = quantized(scheme).folder, set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        whole = dry_run(folder)
        for tp_invariant in (True, False):
            dry_run(folder, TPGroup(1, 2, tp_invariant))
    finally:
        sys.setprofile(None)
    assert not [file for file in files if re.search("torch/_(refs|prims|decomp|meta_reg|dynamo)", file)]
    floats = load_file(quantized(scheme).dequantized / "model.safetensors")
    count = sum(each.numel() for name, each in floats.items() if name.endswith("_proj.weight"))
    assert whole.weight_counts["int8" if scheme.startswith("w8") else "int4"] == count
    assert not [name for name in whole.skipped if ".input_" not in name]

    names = dict.fromkeys(read_headers([folder / "model.safetensors"]), NAME_ONLY)
    assert EngineBuilder.dry_run(Checkpoint.open(folder), Settings(), names).weight_counts == whole.weight_counts


def test_autogptqs_biases_of_zeros_are_accepted(quantized, copy_of):
    folder = copy_of("gptq")
    stored = load_file(folder / "model.safetensors")
    modules = {name.removesuffix(".scales"): each.shape[1] for name, each in stored.items() if name.endswith(".scales")}
    edit_tensors(folder, {f"{module}.bias": torch.zeros(rows).half() for module, rows in modules.items()})
    assert not dry_run(folder).skipped
    assert_equals_transformers(folder, quantized("gptq").dequantized)


@pytest.mark.parametrize(
    ("scheme", "suffix", "tensor", "message"),
    [
        ("gptq", "bias", torch.ones(128), "down_proj.bias is not all zeros"),
        ("gptq-ordered", "g_idx", None, "lacks the tensor .*down_proj.g_idx"),
        ("gptq-ordered", "g_idx", torch.arange(192).int() % 2, "g_idx does not put 64 inputs in each group"),
        ("awq", "g_idx", torch.zeros(192).int(), "holds '.*down_proj.g_idx'"),
        ("awq", "qweight", torch.zeros(128, 24).int(), r"qweight is \[128, 24\], but config.json makes it \[192, 16\]"),
        ("awq", "scales", torch.ones(6, 128).half(), r"scales is \[6, 128\]"),
        ("w4a16-asymmetric", "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        ("w4a16-asymmetric", "weight_zero_point", torch.zeros(128, 6).int(), "eight outputs in each int32"),
        ("w4a16-ordered", "weight_g_idx", None, "lacks the tensor .*weight_g_idx"),
        ("w4a16", "weight_shape", torch.tensor([128, 190]), r"down_proj is \[128, 190\]"),
        ("w8a8-static", "weight_zero_point", torch.ones(128, 1).char(), "weight_zero_point is not all zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_would_change_the_answer_is_refused_by_name(copy_of, scheme, suffix, tensor, message):
    edit_tensors(folder := copy_of(scheme), {f"{DOWN}.{suffix}": tensor})

    def load():
        dry_run(folder)
        load_model(Checkpoint.open(folder), KERNELS["reference"]())

    with pytest.raises(SetupError, match=message):
        load()


@pytest.mark.parametrize(
    ("name", "module", "codes", "section"),
    [
        ("qwen2", "model.embed_tokens", "weight_packed", {"quant_method": "compressed-tensors"}),
        ("gpt2", "transformer.h.0.attn.c_attn", "qweight", {"quant_method": "gptq", "bits": 4}),
        ("qwen2", DOWN, "qweight", None),
    ],
)
def test_a_packed_matrix_that_cannot_be_read_is_not_called_missing(tmp_path, name, module, codes, section):
    folder = write_checkpoint(tmp_path, **ARCHITECTURES[name])
    edit_tensors(folder, {f"{module}.weight": None, f"{module}.{codes}": torch.zeros(8, 8).int()})
    edit_config(folder, quantization_config=section)
    with pytest.raises(SetupError, match=f"has {module} only in a quantized form"):
        dry_run(folder)


def test_unpacked_zero_points_are_used_even_if_the_config_says_symmetric(quantized, copy_of):
    folder = copy_of("w4a16")
    symmetric = read_down(folder)
    edit_tensors(folder, {f"{DOWN}.weight_zero_point": torch.full((128, 3), -3, dtype=torch.int8)})
    shift = 3 * symmetric.group_scales.repeat_interleave(64, 1)
    torch.testing.assert_close(dequantize(read_down(folder)), dequantize(symmetric) + shift)


@pytest.mark.parametrize(("first", "second"), [("w4a16", "w8a16"), ("w8a8-static", "compressed-fp8-channel")])
def test_each_matrix_of_a_mixed_checkpoint_is_read_by_its_own_scheme(quantized, tmp_path, first, second):
    schemes = (first, second, "w4a16-asymmetric")
    sections = [Checkpoint.open(quantized(scheme).folder).config["quantization_config"] for scheme in schemes]
    groups = {each["format"] + str(index): each["config_groups"]["group_0"] for index, each in enumerate(sections)}
    mixed = sections[0] | {"format": "mixed-precision", "config_groups": groups}
    for scheme in schemes:
        edit_config(folder := shutil.copytree(quantized(scheme).folder, tmp_path / scheme), quantization_config=mixed)
        assert_reads_as(folder, quantized(scheme).dequantized)


def test_gptqmodels_dynamic_section_gives_a_module_another_group_size(quantized, copy_of):
    section = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"+:.*": {"group_size": 32}, "-:x": {}}}
    edit_config(folder := copy_of("gptq-asymmetric"), quantization_config=section)
    assert_reads_as(folder, quantized("gptq-asymmetric").dequantized)


@pytest.mark.parametrize(
    ("scheme", "file", "content", "weights_file"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "model"),
        ("gptq-ordered", "quantize_config.json", {"bits": 4, "group_size": 64}, "gptq_model-4bit-64g"),
        ("gptq-channel", "quantize_config.json", {"bits": 4, "model_file_base_name": "mine"}, "mine"),
    ],
)
def test_an_older_export_declares_its_scheme_in_a_file_of_its_own(
    quantized, copy_of, scheme, file, content, weights_file
):
    edit_config(folder := copy_of(scheme), quantization_config=None)
    (folder / file).write_text(json.dumps(content))
    (folder / "model.safetensors").rename(folder / f"{weights_file}.safetensors")
    assert_reads_as(folder, quantized(scheme).dequantized)


@pytest.mark.parametrize(
    ("file", "content"), [("quantize_config.json", '{"bits": 8, "group_size": 128}'), ("quant_config.json", "[1]")]
)
def test_a_file_left_beside_unquantized_weights_is_passed_over(tiny_model, tmp_path, file, content):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / file).write_text(content)
    assert Checkpoint.open(folder).quant_config is None


def test_quantize_config_json_completes_config_json_and_may_not_contradict_its_format(quantized, copy_of):
    folder, section = copy_of("gptq-v2-ordered"), {"quant_method": "gptq", "bits": 4, "group_size": 32}
    (folder / "quantize_config.json").write_text(json.dumps(section | {"checkpoint_format": "gptq_v2"}))
    edit_config(folder, quantization_config=section)
    assert_reads_as(folder, quantized("gptq-v2-ordered").dequantized)
    edit_config(folder, quantization_config=section | {"checkpoint_format": "gptq"})
    with pytest.raises(SetupError, match="differ in checkpoint_format"):
        Checkpoint.open(folder)
