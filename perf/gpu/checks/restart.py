"""Writes a checkpoint to files, serves it from the real engine process, and kills that process in mid-generation.

The requests go on in the next process, as the server would resume them. Their answers are then compared with those of
an engine that has the same weights without the files, and that was never interrupted.
"""

import contextlib
import dataclasses
import os
import signal
import tempfile
import time
from pathlib import Path

from perf.gpu.checks import compare
from perf.gpu.checks.engine_process import mixed_requests, process_settings, serve, write_checkpoint
from perf.gpu.checks.engines import collect, free_memory, load, new_engine, shape_of
from perf.gpu.job import Job
from perf.gpu.random_weights import WeightFormat
from perf.gpu.stand_ins import stand_in_for_children
from steadylm.frontend.engine_client import EngineClient
from steadylm.protocol.outputs import TokenLogprobs
from steadylm.system.errors import EngineFault


def check_restart(job: Job, deterministic: bool) -> None:
    """The deterministic run has a quantized checkpoint, where one misread scale changes the bits."""
    config, output_tokens = shape_of(job, "llama"), job.steps(96, 4)
    weight_format: WeightFormat | None = "fp8-block" if deterministic else None
    requests = mixed_requests(job, config, output_tokens)
    settings = process_settings(job, 16384, deterministic=deterministic)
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


def _kill(supervisor: EngineClient) -> str:
    """Returns what the supervisor makes of the death. Tokens that were still on their way are dropped."""
    os.kill(supervisor._process.pid, signal.SIGKILL)
    try:
        while True:
            supervisor.receive(None)
    except EngineFault as fault:
        return str(fault)
