"""Runs a few steps of small models under compute-sanitizer, which finds reads and writes outside any allocation.

torch's allocator is turned off for this, since it would carve many tensors from one allocation. A CUDA graph cannot be
captured without it. So the steps are padded as if for graphs, and are then launched kernel by kernel.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from perf.gpu.checks.engines import SAMPLINGS, load, new_engine, random_requests, run, shape_of
from perf.gpu.checks.speculation import NEARLY_UNIFORM, ONE_TOKEN, with_small_vocabulary
from perf.gpu.job import Job, Skipped
from steadylm.runner.device import CudaDevice

_OPTIONS = ("--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no", "--print-limit=5", "--launch-timeout=0")
_CLEAN = "ERROR SUMMARY: 0 errors"
_REFUSED = "Device not supported"


def run_sanitizer(job: Job, deterministic: bool) -> None:
    if job.toy or job.dry_run:
        run_steps(job, deterministic)
        job.say("- The steps ran without compute-sanitizer, which needs a GPU")
        return
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if not tool:
        raise Skipped("compute-sanitizer is neither on the PATH nor in /usr/local/cuda/bin.")
    result = subprocess.run(
        [tool, *_OPTIONS, sys.executable, "-m", __name__, "deterministic" if deterministic else "default"],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if _REFUSED in result.stdout:
        raise Skipped("compute-sanitizer does not support this device.")
    is_clean = result.returncode == 0 and _CLEAN in result.stdout
    if not is_clean:
        job.say(f"```\n{result.stdout[:4000]}\n...\n{result.stdout[4000:][-2000:]}\n```")
    job.expect(is_clean, "memcheck found no error" if is_clean else f"memcheck ended with status {result.returncode}")


def run_steps(job: Job, deterministic: bool) -> None:
    """Runs a windowed dense model and one with MLA and experts, through prefill, decoding and verification."""
    dense: dict[str, Any] = {"speculative_decoding_type": "NGram", "kv_cache_dtype": "fp8"}
    latent: dict[str, Any] = {"speculative_decoding_type": "MTP"}
    deepseek = shape_of(job, "deepseek_v3") | job.size({"n_routed_experts": 16}, {})
    # The two modes share the weight formats between them.
    dense["weight_format"] = "nvfp4" if deterministic else "int4-act-order"
    latent["weight_format"] = None if deterministic else "fp8-block"
    for config, options in ((shape_of(job, "mistral", layers=1), dense), (deepseek, latent)):
        config = with_small_vocabulary(config)
        sizes = job.size({"max_num_tokens": 256, "max_batch_size": 8, "cuda_graph_batch_sizes": (8,)}, {})
        loaded = load(job, config, deterministic=deterministic, **options | sizes)
        lengths, samplings = job.size((700, 1, 33, 64, 5), (2,)), (ONE_TOKEN, NEARLY_UNIFORM, *SAMPLINGS)
        with mock.patch.object(CudaDevice, "capture", lambda self, function: function):
            engine = new_engine(job, loaded, pool_tokens=job.size(1024, 16))
            run(engine, *random_requests(config["vocab_size"], lengths, job.size(6, 2), samplings))


def main(mode: str) -> None:
    """The process that compute-sanitizer watches."""
    torch.set_grad_enabled(False)
    run_steps(Job.of(None, False, Path(os.devnull)), mode == "deterministic")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
