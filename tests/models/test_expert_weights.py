"""A layer's experts give the same bits whether they are stored separately or stacked."""

import re
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadylm.system.errors import SetupError
from tests.support.architectures import ARCHITECTURES, write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits
from tests.support.quantized import write_quantized

_EXPERT_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(.*)")


def write_separate(folder, hidden_size):
    sizes = {"hidden_size": hidden_size, "moe_intermediate_size": 32}
    return write_checkpoint(folder, **ARCHITECTURES["qwen3-moe"] | sizes)


def write_stacked(source, folder, transposed):
    """Stacks the experts' matrices, and their FP8 scales if they have any."""
    tensors, parts = {}, defaultdict(lambda: defaultdict(list))
    for name, tensor in sorted(load_file(source / "model.safetensors").items()):  # a gate sorts before its `up`
        if match := _EXPERT_TENSOR.fullmatch(name):
            module, expert, projection, suffix = match.groups()
            parts[f"{module}.{'down' if projection == 'down' else 'gate_up'}_proj{suffix}"][int(expert)].append(tensor)
        else:
            tensors[name] = tensor
    for name, experts in parts.items():
        stack = torch.stack([torch.cat(experts[expert]) for expert in sorted(experts)])
        tensors[name] = stack.mT.contiguous() if transposed else stack
    assert parts
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def logits_of(folder):
    return run_with_logits(EngineFactory(folder).new(), make_request(range(5, 30), max_tokens=2))[1]


@pytest.mark.parametrize("transposed", [False, True], ids=["out by in", "in by out"])
@pytest.mark.parametrize("hidden_size", [32, 64], ids=["square down", "square gate and up"])
def test_stacked_experts_equal_separate_ones(tmp_path, hidden_size, transposed):
    separate = write_separate(tmp_path / "separate", hidden_size)
    assert torch.equal(logits_of(write_stacked(separate, tmp_path / "stacked", transposed)), logits_of(separate))


@pytest.mark.parametrize("transposed", [False, True], ids=["out by in", "in by out"])
def test_stacked_fp8_experts_equal_separate_ones(tmp_path, transposed):
    separate = write_quantized(write_separate(tmp_path / "plain", 70), tmp_path, "deepseek-fp8", block=(16, 32)).folder
    assert torch.equal(logits_of(write_stacked(separate, tmp_path / "stacked", transposed)), logits_of(separate))


def test_a_stack_that_lacks_an_expert_is_refused(tmp_path):
    folder = write_stacked(write_separate(tmp_path / "separate", 70), tmp_path / "stacked", transposed=False)
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.experts.down_proj"
    save_file(tensors | {name: tensors[name][1:].clone()}, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"down_proj is \[6, 70, 32\], but config.json makes it \[7, 70, 32\]"):
        EngineFactory(folder)
