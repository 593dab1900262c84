"""Writes a checkpoint to files, serves it from the real engine process, and kills that process in mid-generation.

The requests go on in the next process, as the server would resume them. Their answers are then compared with those of
an engine that has the same weights without the files, and that was never interrupted.
"""

import contextlib
import dataclasses
import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from perf.gpu.checks import compare
from perf.gpu.checks.engines import check_settings, collect, free_memory, load, new_engine, random_requests, shape_of
from perf.gpu.job import Job
from perf.gpu.random_weights import QUANTIZATION_CONFIGS, RandomWeights, WeightFormat
from perf.gpu.shapes import Config
from perf.gpu.stand_ins import stand_in_for_children
from steadylm.checkpoint.checkpoint import INDEX_FILE, Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.messages import AddSequences
from steadylm.frontend.engine_client import EngineClient
from steadylm.kernels.reference import ReferenceKernels
from steadylm.models.architectures import load_model
from steadylm.protocol.outputs import EngineOutputs, TokenLogprobs
from steadylm.protocol.request import SequenceRequest
from steadylm.system.errors import EngineFault

_SHARDS = 2


def check_restart(job: Job, deterministic: bool) -> None:
    """The deterministic run has a quantized checkpoint, where one misread scale changes the bits."""
    config, output_tokens = shape_of(job, "llama"), job.steps(96, 4)
    weight_format: WeightFormat | None = "fp8-block" if deterministic else None
    requests = random_requests(
        config["vocab_size"], job.size((2500, 1, 33, *range(100, 116, 2)), (3, 2)), output_tokens
    )
    requests = [dataclasses.replace(request, id=number, parent_id=number) for number, request in enumerate(requests)]
    small: dict[str, Any] = job.size({}, {"max_num_tokens": 2})  # the interpreter is slow to warm up
    settings = Settings(
        device=job.device,
        kernels="triton",
        deterministic=deterministic,
        kv_cache_max_tokens=job.size(16384, 64),
        **check_settings(job) | small,
    )
    answers: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}

    with tempfile.TemporaryDirectory(dir=job.scratch) as name, stand_in_for_children(job):
        write_checkpoint(Path(name), config, job.device, weight_format)
        free_memory()
        began_at_s = time.monotonic()
        with contextlib.closing(EngineClient(Path(name), settings)) as supervisor:
            ready = supervisor.wait_until_ready(lambda line: None)
            job.say(f"- The engine process loaded the files and started in {time.monotonic() - began_at_s:.0f} s")
            for report in serve(supervisor, requests):
                collect(report, answers)
                if max(map(len, answers.values())) >= output_tokens // 2:
                    break
            job.say(f"- It was killed after {sum(map(len, answers.values())):,} tokens: {_kill(supervisor)}")

            began_at_s = time.monotonic()
            supervisor.restart(ready.capacity)
            supervisor.wait_for_load(lambda line: None)
            job.say(f"- The next one started in {time.monotonic() - began_at_s:.0f} s")
            resumed = [
                dataclasses.replace(request, output_ids=tuple(score.token for score in answers[request.id]))
                for request in requests
            ]
            for report in serve(supervisor, resumed):
                collect(report, answers)

    is_complete = all(len(answer) == output_tokens for answer in answers.values())
    job.expect(is_complete, f"{len(requests)} requests went on to {output_tokens} tokens each", needs_values=False)
    reference = new_engine(job, load(job, config, weight_format=weight_format, deterministic=deterministic))
    compare.expect_same_answers(job, "Against no restart", requests, list(answers.values()), reference, deterministic)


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


def _kill(supervisor: EngineClient) -> str:
    """Returns what the supervisor makes of the death. Tokens that were still on their way are dropped."""
    os.kill(supervisor._process.pid, signal.SIGKILL)
    try:
        while True:
            supervisor.receive(None)
    except EngineFault as fault:
        return str(fault)
