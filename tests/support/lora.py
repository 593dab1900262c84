"""LoRA adapters with random weights, written by peft, and engines that serve them."""

import warnings
from dataclasses import replace

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings, format_lora_setting
from steadylm.engine.builder import EngineBuilder
from tests.support.engines import make_request

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY_PROJECTION = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]


def load_base_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def write_lora_adapter(folder, base, seed=0, dtype=torch.float32, **config):
    """Writes a random LoRA adapter. `base` is a checkpoint's folder, or a loaded model, which peft then modifies."""
    base = base if isinstance(base, torch.nn.Module) else load_base_model(base)
    config = {"r": 5, "lora_alpha": 7, "target_modules": EVERY_PROJECTION, "init_lora_weights": False} | config
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        get_peft_model(base, LoraConfig(**config)).to(dtype).save_pretrained(folder)
    return folder


def peft_logits(base, adapter, prompt, output):
    """Returns the logits that peft computes for each token of `output`."""
    model = PeftModel.from_pretrained(load_base_model(base), adapter)
    return model(torch.tensor([[*prompt, *output]])).logits[0, len(prompt) - 1 : -1].detach()


def load_with_lora(base, adapters, **settings):
    """Loads a model with LoRA adapters, as the engine process does. `adapters` maps each name to its folder."""
    lora = format_lora_setting({name: str(folder) for name, folder in adapters.items()})
    settings = Settings(**{"model": str(base), "lora": lora or None, "threads": 2, "device": "cpu"} | settings)
    return EngineBuilder.load(Checkpoint.open(base), settings)


def make_lora_request(adapter, prompt_ids, **sampling):
    return replace(make_request(prompt_ids, **sampling), lora_name=adapter)
