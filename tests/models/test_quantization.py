import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.kernels.weights import QuantizedWeight, dequantize, fuse_weights, slice_weight
from steadylm.models.loader import WeightLoader
from steadylm.system.errors import SetupError
from tests.models.test_architectures import KERNELS
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.quantized import NVFP4_SIZES, SCHEMES, write_quantized

CASES = [(scheme, "cpu") for scheme in SCHEMES] + [("deepseek-fp8", "reference"), ("modelopt-nvfp4", "triton")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A float checkpoint with a dense layer and an MoE layer."""
    sizes = NVFP4_SIZES | {"intermediate_size": 144, "moe_intermediate_size": 48, "num_experts": 4}
    return write_checkpoint(tmp_path_factory.mktemp("float"), **ARCHITECTURES["qwen3-moe"] | sizes)


@pytest.mark.parametrize(("scheme", "kernels"), CASES)
def test_a_checkpoint_equals_its_dequantized_weights_in_transformers(source, tmp_path, scheme, kernels):
    folder, dequantized = write_quantized(source, tmp_path, scheme, exclude=["*.0.self_attn.*", "*.1.*.v_proj"])
    prompt, engines = list(range(5, 12)), EngineFactory(folder, KERNELS[kernels]())
    tokens, logits = run_with_logits(engines.new(), make_request(prompt, max_tokens=1))

    theirs = AutoModelForCausalLM.from_pretrained(dequantized, dtype=torch.float32, experts_implementation="eager")
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scheme", "columns"),
    [
        ("deepseek-fp8", [(0, 144), (32, 100), (48, 144), (5, 70), (40, 50)]),
        ("compressed-fp8-channel", [(0, 7), (7, 144)]),
        ("modelopt-nvfp4", [(0, 16), (48, 144)]),
    ],
)
def test_a_cut_is_that_part_of_the_matrix_and_copies_no_code(source, tmp_path, scheme, columns):
    weights = WeightLoader.from_checkpoint(Checkpoint.open(write_quantized(source, tmp_path, scheme).folder))
    whole = weights.read_matrix("model.layers.0.mlp.down_proj", 80, 144)
    for start, stop in columns:
        part = slice_weight(whole, slice(3, 41), slice(start, stop))
        assert torch.equal(dequantize(part), dequantize(whole)[3:41, start:stop])
        assert part.group_scales.shape == (38, -(-(stop - start) // part.group_size))
        assert part.codes.untyped_storage().data_ptr() == whole.codes.untyped_storage().data_ptr()
    assert isinstance(fuse_weights([whole, whole]), QuantizedWeight)


def compressed(format_name, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}


FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
GPTQ = {"quant_method": "gptq", "bits": 4}
MIXED = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A8_AWQ"}}


@pytest.mark.parametrize(
    ("section", "named"),
    [
        (GPTQ | {"bits": 8}, "quantized with GPTQ of 8 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "GPTQ of 3 bits"),
        (GPTQ | {"group_size": 16}, "GPTQ in groups of 16 rather than a multiple of 32"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "format 'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "packed into 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "with the adapter"),
        ({"quant_method": "gptq"}, "malformed: it lacks 'bits'"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ in the version 'gemv'"),
        ({"quant_method": "awq", "format": "marlin"}, "AWQ in the format 'marlin'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq'"),
        ({"quant_method": "awq", "bits": 3}, "AWQ of 3 bits"),
        ({"quant_method": "exl2"}, "'exl2'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, "'W4A8_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "groups of 32"),
        (compressed("pack-quantized", type="int", num_bits=3, strategy="group"), "'pack-quantized', of 'int3'"),
        (compressed("pack-quantized", num_bits=4, strategy="group", group_size=48), "groups of 48"),
        (compressed("pack-quantized", num_bits=8, strategy="group"), "'int8' by 'group'"),
        (compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False), "asymmetric 'int8'"),
        (compressed("marlin-24", num_bits=4, strategy="channel"), "'marlin-24'"),
        (compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group"), "'mxfp4-pack-quantized'"),
        (compressed("float-quantized", **FP8, symmetric=False), "asymmetric"),
        (compressed("float-quantized", **FP8) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed("float-quantized", **FP8) | {"transform_config": {"config_groups": {}}}, "transforms"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "malformed: a block must be"),
        ("fp8", "malformed"),
    ],
)
def test_another_scheme_is_refused_by_name_from_the_config_alone(tmp_path, section, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": section}))
    with pytest.raises(SetupError, match=named):
        Checkpoint.open(tmp_path)
