"""Calls the quantization libraries. It runs in their environments, so it imports nothing from this project.

The working folder has the float model in `source`, and a folder for each job. A job's checkpoint is in `quantized`. Its
matrices go to `unpacked.safetensors`, in float32, as the library's own code unpacks them.
"""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

SOURCE = "source"
Matrices = Iterator[tuple[str, Tensor]]


def calibration_data() -> list[dict[str, Any]]:
    token_ids = torch.randint(3, 250, (8, 128), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in token_ids.tolist()]


def export_autoawq(folder: str) -> None:
    from awq import AutoAWQForCausalLM

    model, samples = AutoAWQForCausalLM.from_pretrained(SOURCE), [each["input_ids"] for each in calibration_data()]
    config = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    model.quantize(AutoTokenizer.from_pretrained(SOURCE), config, calib_data=samples, max_calib_seq_len=128)
    model.save_quantized(folder)


def export_autogptq(folder: str, **options: Any) -> None:
    """AutoGPTQ's model classes need a GPU, so this drives its quantizer and its packer, as optimum does."""
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.modeling._utils import pack_model
    from auto_gptq.quantization import GPTQ

    config = BaseQuantizeConfig(bits=4, **options)
    model: Any = AutoModelForCausalLM.from_pretrained(SOURCE)
    solvers = {name: GPTQ(module) for name, module in model.named_modules() if name.endswith("_proj")}
    for solver in solvers.values():
        solver.quantizer.configure(4, perchannel=True, sym=config.sym, mse=False)
        solver.layer.register_forward_hook(lambda _, inputs, out, solver=solver: solver.add_batch(inputs[0], out))
    with torch.no_grad():
        model(torch.tensor([each["input_ids"] for each in calibration_data()]))
    vars(torch.cuda)["synchronize"] = lambda: None  # the solver calls it even on a CPU
    results = {
        name: (solver.quantizer, *solver.fasterquant(group_size=config.group_size, actorder=config.desc_act))
        for name, solver in solvers.items()
    }
    pack_model(model.half(), results, 4, config.group_size, use_triton=False, desc_act=config.desc_act)
    model.save_pretrained(folder)
    config.save_pretrained(folder)


def import_gptqmodel() -> Any:
    """It imports torchvision for its vision models without requiring it. A stand-in spares installing that."""
    for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
        sys.modules.setdefault(name, MagicMock())
    return importlib.import_module("gptqmodel")


def export_gptqmodel(folder: str, **options: Any) -> None:
    library = import_gptqmodel()
    model = library.GPTQModel.load(
        SOURCE, library.QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **options)
    )
    model.quantize(calibration_data())
    model.save(folder)


def export_llmcompressor(folder: str, inputs: dict[str, Any] | None = None, **weights: Any) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = AutoModelForCausalLM.from_pretrained(SOURCE, torch_dtype=torch.bfloat16)
    weights["strategy"] = "group" if "group_size" in weights else "channel"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, dataset=Dataset.from_list(calibration_data()), recipe=recipe, num_calibration_samples=8)
    model.save_pretrained(folder, save_compressed=True)


def stored_modules(folder: str, marker: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields each module that has the tensor `marker`, with its tensors. Scales are widened to float32."""
    tensors = load_file(f"{folder}/model.safetensors")
    for module in (name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")):
        own = {name.removeprefix(f"{module}."): each for name, each in tensors.items() if name.startswith(f"{module}.")}
        yield module, {name: each.float() if each.is_floating_point() else each for name, each in own.items()}


def quantization_config(folder: str) -> Any:
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def unpack_autoawq(folder: str) -> Matrices:
    from awq.utils.packing_utils import dequantize_gemm

    for name, stored in stored_modules(folder, "qweight"):
        yield name, dequantize_gemm(**stored, bits=4, group_size=quantization_config(folder)["group_size"]).T


def unpack_autogptq(folder: str) -> Matrices:
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    group_size = BaseQuantizeConfig.from_pretrained(folder).group_size
    for name, stored in stored_modules(folder, "qweight"):
        inputs, outputs = len(stored["g_idx"]), len(stored["bias"])
        layer = QuantLinear(4, group_size, inputs, outputs, bias=True, weight_dtype=torch.float32)
        layer.load_state_dict(stored)
        yield name, layer(torch.eye(inputs)).T


def unpack_gptqmodel(folder: str) -> Matrices:
    library = import_gptqmodel()
    model = library.GPTQModel.load(folder, device="cpu", dtype=torch.float16, backend=library.BACKEND.TORCH).model
    for name, _ in stored_modules(folder, "qweight"):
        yield name, model.get_submodule(name).float().dequantize_weight().T


def unpack_compressed_tensors(folder: str, old_interface: bool = False) -> Matrices:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config = quantization_config(folder)
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    for name, stored in stored_modules(folder, "weight_scale"):
        if old_interface:
            yield name, compressor().decompress_weight(stored, scheme.weights)
        else:
            yield name, compressor.decompress(stored, scheme)["weight"]


UNPACKERS: dict[str, Callable[[str], Matrices]] = {
    "autoawq": unpack_autoawq,
    "autogptq": unpack_autogptq,
    "gptqmodel": unpack_gptqmodel,
    "compressed-tensors": unpack_compressed_tensors,
    "compressed-tensors-0.9": partial(unpack_compressed_tensors, old_interface=True),
}
_DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
_STATIC = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
_LLMCOMPRESSOR_OPTIONS: dict[str, dict[str, Any]] = {
    "w4a16": {"num_bits": 4, "group_size": 128, "actorder": "weight"},
    "asymmetric": {"num_bits": 4, "group_size": 32, "symmetric": False},
    "channel": {"num_bits": 4},
    "w8a16": {"num_bits": 8},
    "w8a8": {"num_bits": 8, "inputs": _DYNAMIC},
    "w8a8-static": {"num_bits": 8, "inputs": _STATIC},
}
EXPORTS: dict[str, tuple[Callable[..., None], dict[str, Any], str]] = {
    "autoawq": (export_autoawq, {}, "autoawq"),
    "autogptq-ordered": (export_autogptq, {"group_size": 32, "desc_act": True, "sym": False}, "autogptq"),
    "autogptq-channel": (export_autogptq, {"group_size": -1, "desc_act": False}, "autogptq"),
    "gptqmodel-asymmetric": (export_gptqmodel, {"group_size": 32, "desc_act": False, "sym": False}, "gptqmodel"),
    "gptqmodel-v2-ordered": (export_gptqmodel, {"group_size": 64, "desc_act": True, "format": "gptq_v2"}, "gptqmodel"),
    "llmcompressor-ordered": (
        export_llmcompressor,
        {"num_bits": 4, "group_size": 32, "actorder": "group"},
        "compressed-tensors-0.9",
    ),
    **{
        f"llmcompressor-{name}": (export_llmcompressor, options, "compressed-tensors")
        for name, options in _LLMCOMPRESSOR_OPTIONS.items()
    },
}
"""For each export: its function, that function's options, and its key in `UNPACKERS`."""


def main() -> None:
    exports, unpacker_by_job = json.loads(sys.argv[1])
    for job in exports:
        export, options, unpacker_by_job[job] = EXPORTS[job]
        export(f"{job}/quantized", **options)
    for job, unpacker in unpacker_by_job.items():
        matrices = {f"{name}.weight": each.contiguous() for name, each in UNPACKERS[unpacker](f"{job}/quantized")}
        save_file(matrices, f"{job}/unpacked.safetensors")


if __name__ == "__main__":
    main()
