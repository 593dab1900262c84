"""Checks LoRA adapters in a mixed batch, with fewer slots than adapters, against transformers with each one merged."""

import dataclasses
import itertools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from perf.gpu.checks import compare
from perf.gpu.checks.engines import free_memory, load, new_engine, random_requests, run, shape_of, uncached
from perf.gpu.checks.families import own_logprobs, reference_logprobs
from perf.gpu.job import Job
from perf.gpu.models import load_transformers
from perf.gpu.shapes import Config
from steadylm.config.settings import format_lora_setting

Factors = dict[str, tuple[Tensor, Tensor]]
"""An adapter's A and B matrices, by the module that they change."""

_STRENGTH = 0.5
"""The size of an adapter's change to a matrix, relative to the matrix. An adapter that is left out is then obvious."""


def check_adapters(job: Job, deterministic: bool) -> None:
    config, ranks = shape_of(job, "llama"), job.size((16, 8, 64), (2, 4))
    adapters = {f"rank{rank}": _random_factors(config, rank) for rank in ranks}
    names = [*adapters, ""]
    lengths = job.size((1500, 1, 33, 64, *range(100, 124, 2)), (3, 2, 2))
    requests = [
        dataclasses.replace(request, lora_name=name)
        for request, name in zip(
            random_requests(config["vocab_size"], lengths, job.steps(48, 2)), itertools.cycle(names)
        )
    ]
    with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
        lora = format_lora_setting(
            {name: str(_write(Path(folder, name), factors)) for name, factors in adapters.items()}
        )
        engine = new_engine(job, load(job, config, lora=lora, max_loras=len(ranks) - 1, deterministic=deterministic))
        answers, _ = run(engine, *requests)
        if deterministic:
            alone = [run(engine, request)[0][0] for request in uncached(requests)]
            compare.expect_same_bits(job, "In a mixed batch against alone", answers, alone)
    del engine
    free_memory()

    model = load_transformers(config, job.device, torch.float32)
    for index, name in enumerate(names):
        own_requests, own_answers = requests[index :: len(names)], answers[index :: len(names)]
        changes = {module: b.to(job.device) @ a.to(job.device) for module, (a, b) in adapters.get(name, {}).items()}
        for module, change in changes.items():
            model.get_submodule(module).weight += change
        ours, expected = own_logprobs(own_answers), reference_logprobs(job, model, own_requests, own_answers)
        for module, change in changes.items():
            model.get_submodule(module).weight -= change
        subject = f"{f'Adapter {name}' if name else 'No adapter'}, against transformers"
        compare.expect_within(
            job, subject, compare.Error.between(ours, expected), compare.rounding_limit(job), len(ours)
        )


def _random_factors(config: Config, rank: int) -> Factors:
    """Adapts every projection of a Llama. bfloat16 holds the values exactly."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    generator = torch.Generator().manual_seed(rank)

    def normal(rows: int, columns: int, gain: float) -> Tensor:
        return torch.randn(rows, columns, generator=generator).mul(gain * columns**-0.5).bfloat16().float()

    return {
        f"model.layers.{layer}.{projection}": (normal(rank, inputs, 1), normal(outputs, rank, _STRENGTH))
        for layer in range(config["num_hidden_layers"])
        for projection, (outputs, inputs) in shapes.items()
    }


def _write(folder: Path, factors: Factors) -> Path:
    """Writes PEFT's files, with a scale of 1."""
    rank = len(next(iter(factors.values()))[0])
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": matrix
        for module, pair in factors.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
