"""What the server's processes hold besides the KV cache, and how much of that is the weights."""

import multiprocessing
import random
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

from perf.load.completions_client import run_load
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from tests.support.server import flags_for, running_server


def proportional_bytes(processes: Iterable[psutil.Process]) -> int:
    """Their proportional set size. It is too low if some other program that has loaded torch is running."""
    ours = psutil.Process().memory_full_info()
    borrowed_bytes = ours.pss - ours.uss  # our share of Python's and NumPy's pages would be theirs without us
    return int(sum(process.memory_full_info().pss for process in processes) + borrowed_bytes)


def describe_footprint(checkpoint: Checkpoint, settings: Mapping[str, str], workloads: Sequence[Workload]) -> str:
    """Of a server that has served a batch of each workload, from a pool that just fits the longest request.

    That pool stays in the figure. Subtracting it would assume that all its pages had been touched.
    """
    block_size = Settings().kv_cache_tokens_per_block
    pool_tokens = -(-max(workload.longest_request for workload in workloads) // block_size) * block_size
    rng = random.Random(0)
    with running_server(checkpoint.folder, *flags_for(settings), f"--kv_cache_max_tokens={pool_tokens}") as server:
        for workload in workloads:
            run_load(server.gateway, workload.warm_up().load(rng, checkpoint.size("vocab_size")))
        processes = server.processes()
        held_bytes = proportional_bytes(processes)
        resident_bytes = sum(process.memory_info().rss for process in processes)  # an upper bound
    return (
        f"The server's {len(processes)} processes hold {held_bytes / 1e6:,.0f} MB (proportional set size),"
        f" including a minimal KV cache of {pool_tokens:,} tokens.\n"
        f"Their resident sizes, which count shared pages repeatedly, sum to {resident_bytes / 1e6:,.0f} MB."
    )


def describe_weights(checkpoint: Checkpoint, settings: Mapping[str, str]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        held_bytes = worker.submit(_model_bytes, checkpoint, settings).result()
    file_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
    return (
        f"The loaded model takes {held_bytes / 1e6:,.0f} MB, which is {held_bytes / file_bytes:.2f} times"
        f" the {file_bytes / 1e6:,.0f} MB of its weight files."
    )


def _model_bytes(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> int:
    """What a second engine adds to a process: every copy of the weights, mapped files too, but no library or code."""
    from steadylm.engine.builder import load_engine  # only in the worker, or we would share the server's pages

    engines, resident_bytes = [], []
    for _ in range(2):
        engines.append(load_engine(checkpoint, Settings(**settings, kv_cache_max_tokens=64), lambda notice: None))
        resident_bytes.append(psutil.Process().memory_info().rss)
    return int(resident_bytes[1] - resident_bytes[0])
