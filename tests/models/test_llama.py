import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from steadylm.core.errors import SetupError
from steadylm.kernels.reference import ReferenceKernels
from tests.support.engines import Engines, request, run
from tests.support.models import write_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CHECKPOINTS = {
    "bfloat16": {},
    "float16-tied": {"dtype": torch.float16, "tie_word_embeddings": True},
    "float32-sharded": {"dtype": torch.float32, "max_shard_size": "100KB"},
    "biases": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
}


@pytest.mark.parametrize("device", [None, "cpu", "cuda"], ids=["numba", "reference", "reference-cuda"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tokens_and_log_probs_equal_transformers_in_float32(tmp_path, name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    folder, prompt = write_tiny_model(tmp_path, **CHECKPOINTS[name]), list(range(5, 80))
    engines = Engines(folder, device and ReferenceKernels(torch.device(device)))
    (output,), _ = run(engines.new(budget=32), request(prompt))
    tokens, log_probs = map(list, zip(*output, strict=True))

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1)
    assert tokens == expected.indices.tolist()
    assert log_probs == pytest.approx(expected.values.tolist(), abs=5e-5)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_tensor, "lacks the tensor model.norm.weight"),
        (truncate, "model.safetensors is damaged or cut short"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: edit_config(folder, intermediate_size=100), r"gate_proj.weight is \[101, 66\]"),
        (lambda folder: edit_config(folder, model_type="mamba"), "type is 'mamba'"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "yarn"}), "RoPE scaling is 'yarn'"),
    ],
)
def test_a_broken_checkpoint_is_refused_with_the_cause(tmp_path, damage, message):
    damage(write_tiny_model(tmp_path))
    with pytest.raises(SetupError, match=message):
        Engines(tmp_path)
