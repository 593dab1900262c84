"""What the checks of the real engine process share: a checkpoint on disk, settings, requests and a serving loop."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from perf.gpu.checks.engines import check_settings, random_requests
from perf.gpu.job import Job
from perf.gpu.random_weights import QUANTIZATION_CONFIGS, RandomWeights, WeightFormat
from perf.gpu.shapes import Config
from steadylm.checkpoint.checkpoint import INDEX_FILE, Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.messages import AddSequences
from steadylm.frontend.engine_client import EngineClient
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.architectures import load_model
from steadylm.protocol.outputs import EngineOutputs
from steadylm.protocol.request import SequenceRequest

_SHARDS = 2


def mixed_requests(job: Job, config: Config, output_tokens: int) -> list[SequenceRequest]:
    """Returns one long prompt and several short ones, with ids that count from 0."""
    lengths = job.size((2500, 1, 33, *range(100, 116, 2)), (3, 2))
    requests = random_requests(config["vocab_size"], lengths, output_tokens)
    return [dataclasses.replace(request, id=number, parent_id=number) for number, request in enumerate(requests)]


def process_settings(job: Job, kv_cache_tokens: int, **overrides: Any) -> Settings:
    small: dict[str, Any] = job.size({}, {"max_num_tokens": 2})  # the interpreter is slow to warm up
    return Settings(
        device=job.device,
        kernels="triton",
        kv_cache_max_tokens=job.size(kv_cache_tokens, 64),
        **check_settings(job) | small | overrides,
    )


def write_checkpoint(folder: Path, config: Config, device: str, weight_format: WeightFormat | None) -> None:
    """Writes the weights that `load_random` would make on that device, as safetensors shards with an index."""
    weights = RandomWeights(torch.device(device), weight_format, keep=True)
    load_model(Checkpoint(folder, config), ReferenceKernels(torch.device(device)), weights, max_seq_len=2)  # reads each
    names, shard_of = list(weights.kept), dict[str, str]()
    for index in range(_SHARDS):
        shard = f"model-{index + 1:05}-of-{_SHARDS:05}.safetensors"
        save_file({name: weights.kept.pop(name).cpu() for name in names[index::_SHARDS]}, folder / shard)
        shard_of |= dict.fromkeys(names[index::_SHARDS], shard)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": shard_of}))
    quantization = {"quantization_config": QUANTIZATION_CONFIGS[weight_format]} if weight_format else {}
    (folder / "config.json").write_text(json.dumps(config | quantization))


def serve(supervisor: EngineClient, requests: Sequence[SequenceRequest]) -> Iterator[EngineOutputs]:
    """Sends the requests, and yields each step's report until all have ended."""
    for request in requests:
        supervisor.send(AddSequences.of([request]))
    unfinished = len(requests)
    while unfinished:
        for message in supervisor.receive(None):
            if isinstance(message, EngineOutputs):
                unfinished -= sum(output.finish_reason is not None for output in message.outputs)
                yield message
