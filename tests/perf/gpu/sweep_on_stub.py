"""Runs the tile sweep's code for a real card against the stub launcher.

Run as `python -m tests.perf.gpu.sweep_on_stub CHECK FOLDER`, without TRITON_INTERPRET. A check passes by returning.
"""

import dataclasses
import math
import os
import re
import sys
from pathlib import Path

import torch
import triton

from perf.gpu.job import Job
from perf.gpu.models import load_random
from perf.gpu.stub.launcher import META, install
from perf.gpu.stub.torch_cuda import pretend_cuda
from perf.gpu.sweep.compiler_pool import CompilerPool, listing_variants
from perf.gpu.sweep.recording import Recording, StepShape
from perf.gpu.sweep.timing import GraphTimer
from perf.gpu.sweep.tuner import Scope, sweep_tiles
from steadylm.kernels.cuda.tile_table import KERNELS, read_tile_file


class KillsItsReader:
    def __reduce__(self):
        return os._exit, (1,)


def compilers_fill_the_cache_and_name_each_flaw(folder):
    stub, hits = install(compiles=True), []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    kernels, x = stub.kernels(), torch.empty(4, 4096, dtype=torch.bfloat16, device=META)
    with listing_variants() as variants:
        kernels.activate(x, "silu", True)
        kernels.logprobs(x.float(), x.long())
    assert (len(variants), hits, stub.launched) == (2, [], {})
    good, scan = variants

    def changed(variant, name, **fields):
        return dataclasses.replace(variant, key=name, **fields)

    odd_sizes = {position: 3 * value for position, value in good.constants.items()}
    wide = {position: 16 * value for position, value in scan.constants.items()}
    flaws = {
        changed(good, "crash", constants={(0,): KillsItsReader()}): "crashes the compiler",
        changed(good, "odd", constants=odd_sizes): "does not compile",
        changed(scan, "tight", constants=wide, options=scan.options | {"maxnreg": 24}): "spills in an inner loop",
    }
    pool = CompilerPool(1, stub.card.shared_bytes)
    try:
        pool.submit([*flaws, good])
        for variant, flaw in flaws.items():
            assert pool.flaw([good, variant], math.inf).startswith(flaw), flaw
        assert pool.flaw([good], math.inf) == ""
    finally:
        pool.close()

    kernels.activate(x, "silu", True)
    assert hits == [True]
    kernels.activate(x, "gelu", True)
    with listing_variants() as again:  # although this process has the variant now
        kernels.activate(x, "gelu", True)
    assert (len(again), stub.launched.total()) == (1, 2)


def every_model_is_swept_and_an_engine_uses_the_table(folder):
    stub, job = install(), Job.of(None, False, folder / "report.md")
    replay, replay_us, forced = Recording.replay, GraphTimer._replay_us, {"count": 0}

    def noting_replay(recording, method, arguments, tiles):
        forced["count"] = len(tiles)
        return replay(recording, method, arguments, tiles)

    Recording.replay = noting_replay
    GraphTimer._replay_us = lambda *given: replay_us(*given) * 0.9 ** forced["count"]  # so every candidate wins
    few_experts = {"n_routed_experts": 16, "num_experts": 8}
    cases = [dataclasses.replace(case, config=case.config | few_experts) for case in Scope.of(job).cases]
    with pretend_cuda(stub):
        sweep_tiles(job, Scope(cases, [StepShape(4, 1, 511), StepShape(1, 8192, 0)], max_candidates=1))

    report, entries = job.report.read_text(), read_tile_file(job.tile_table)[stub.card.name]
    assert {key.kernel for key in entries} == KERNELS
    assert not any(text in report for text in ("Not reached", "cannot run", "**"))
    assert all(f"{library} " in report for library in ("cuBLAS", "_scaled_mm", "_grouped_mm", "cuDNN"))

    settings = {"max_seq_len": 64, "max_num_tokens": 8, "max_batch_size": 4, "tile_table": str(job.tile_table)}
    with pretend_cuda(stub):
        loaded = load_random(job.config, "cuda", layers=1, deterministic=True, **settings)
        loaded.start()
    assert int(re.search(r"of which (\d+) fit", loaded.kernels.gpu.tiles.usage())[1]) >= 10


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
