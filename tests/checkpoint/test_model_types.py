"""A config that leaves things unsaid, or says them in an older way, means here what it means to transformers."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from steadylm.checkpoint.config_defaults import NATIVE_MODEL_DEFAULTS
from steadylm.kernels.reference import ReferenceKernels
from tests.support.architectures import GEMMA3, LLAMA3_ROPE, VISION, WINDOW, write_checkpoint
from tests.support.engines import EngineFactory, make_request, run_with_logits


@pytest.mark.parametrize("model_type", NATIVE_MODEL_DEFAULTS)
def test_defaults_are_those_of_transformers(model_type):
    whole = AutoConfig.for_model(model_type)
    if model_type in ("idefics3", "smolvlm"):  # checkpoints have a `text_config`, whose own defaults then apply
        whole = AutoConfig.for_model(model_type, text_config={"model_type": "llama"})
    config = whole.get_text_config()
    theirs = config.to_dict() | {"tie_word_embeddings": whole.tie_word_embeddings}
    if rope := theirs.get("rope_parameters"):
        theirs["rope_theta"] = rope.get("full_attention", rope)["rope_theta"]
        theirs["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta")
        theirs["partial_rotary_factor"] = rope.get("partial_rotary_factor")
        theirs["rope_parameters"] = without(rope, "rope_theta")
    if "full_attention" in (theirs.get("layer_types") or ()):
        theirs["sliding_window_pattern"] = theirs["layer_types"].index("full_attention") + 1
    if "use_sliding_window" in theirs:
        theirs["sliding_window"] = AutoConfig.for_model(model_type, use_sliding_window=True).sliding_window
    ours = NATIVE_MODEL_DEFAULTS[model_type]
    assert ours == {key: theirs[key] if key in theirs else getattr(config, key) for key in ours}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def older_rope(config, type_key):
    rope = config["rope_parameters"]
    scaling = without(rope, "rope_theta", "rope_type") | {type_key: rope["rope_type"]}
    return without(config, "rope_parameters") | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def older_gemma(config):
    older = {"rope_theta": 5000.0, "rope_local_base_freq": 100.0, "sliding_window_pattern": 2}
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return without(config, "rope_parameters", "layer_types", "_sliding_window_pattern") | older | scaling


def sparse_gemma(config):
    """Cuts a config down to what the first multimodal Gemmas had: sizes, a RoPE scaling, and nothing else."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window", "model_type")
    text = {key: config["text_config"][key] for key in sizes} | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    return {key: config[key] for key in ("model_type", "vision_config", "mm_tokens_per_image")} | {"text_config": text}


DEFAULT_HEADS = {
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "initializer_range": 0.05,
}
SPELLINGS = {
    "rope_scaling": ({"model_type": "llama", "rope_parameters": LLAMA3_ROPE}, lambda c: older_rope(c, "rope_type")),
    "rope_scaling.type": (
        {"model_type": "qwen2", "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
        lambda config: without(older_rope(config, "type"), "layer_types"),
    ),
    "sliding_window_pattern": ({"model_type": "gemma3_text", **GEMMA3}, older_gemma),
    "sparse text_config": (
        {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": WINDOW, "vision": VISION}
        | DEFAULT_HEADS,
        sparse_gemma,
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_older_spelling_gives_the_logits_of_transformers(tmp_path, spelling):
    options, respell = SPELLINGS[spelling]
    path = write_checkpoint(tmp_path, **options) / "config.json"
    path.write_text(json.dumps(respell(json.loads(path.read_text()))))
    prompt, engines = list(range(5, 45)), EngineFactory(tmp_path, ReferenceKernels(torch.device("cpu")))
    _, logits = run_with_logits(engines.new(), make_request(prompt, max_tokens=1))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(logits, theirs(torch.tensor([prompt])).logits[0, -1:].detach(), atol=1e-4, rtol=0)
