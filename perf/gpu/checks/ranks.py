"""Serves a written checkpoint on one GPU and on several, and requires the same bits in deterministic mode.

The ranks are those of the real engine process, with NCCL. A toy run has two of them on the CPU, with gloo.
"""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from perf.gpu.checks import compare
from perf.gpu.checks.engine_process import mixed_requests, process_settings, serve, write_checkpoint
from perf.gpu.checks.engines import Answers, collect, free_memory, load, new_engine, run, shape_of
from perf.gpu.job import Job, Skipped
from perf.gpu.shapes import Config
from perf.gpu.stand_ins import stand_in_for_children
from steadylm.frontend.engine_client import EngineClient
from steadylm.protocol.outputs import TokenLogprobs
from steadylm.protocol.request import SequenceRequest

_TP_SIZES = (8, 4, 2)
"""The check takes the largest that the machine has GPUs for, and that divides the model's heads."""


def check_ranks(job: Job, family: str) -> None:
    num_gpus = 2 if job.toy or job.dry_run else torch.cuda.device_count()
    if num_gpus < 2:
        raise Skipped("It needs two GPUs or more. The part `shards` checks the kernels on one.")
    config = shape_of(job, family)
    tp_size = next(size for size in _TP_SIZES if size <= num_gpus and config["num_attention_heads"] % size == 0)
    requests = mixed_requests(job, config, job.steps(64, 2))
    if job.dry_run:  # the stub is one GPU, so this runs the first rank's launches alone
        run(new_engine(job, load(job, config, deterministic=True, tp_size=tp_size)), *requests)
        job.say(f"- The first of {tp_size} ranks ran")
        return

    with tempfile.TemporaryDirectory(dir=job.scratch) as name, stand_in_for_children(job):
        write_checkpoint(Path(name), config, job.device, None)
        free_memory()
        expected = _answers(job, Path(name), requests, {})
        for layout in _layouts(config, tp_size):
            subject = ", ".join(f"{setting} {value}" for setting, value in layout.items())
            compare.expect_same_bits(job, subject, _answers(job, Path(name), requests, layout), expected)


def _layouts(config: Config, tp_size: int) -> list[dict[str, Any]]:
    layouts: list[dict[str, Any]] = [{"tp_size": tp_size}]
    if "num_experts_per_tok" in config:
        layouts.append({"tp_size": tp_size, "ep_size": tp_size, "enable_attention_dp": True})
    return layouts


def _answers(job: Job, folder: Path, requests: Sequence[SequenceRequest], layout: dict[str, Any]) -> Answers:
    settings = process_settings(job, 32768, deterministic=True, **layout)
    answers: dict[int, list[TokenLogprobs]] = {request.id: [] for request in requests}
    with contextlib.closing(EngineClient(folder, settings)) as client:
        client.wait_until_ready(lambda line: None)
        for report in serve(client, requests):
            collect(report, answers)
    return list(answers.values())
