"""What the server's processes hold besides the KV pool."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from perf.contenders import served
from perf.server import running_server
from perf.workloads import Workload
from steadylm.core.checkpoint import Checkpoint
from steadylm.core.settings import Settings


@dataclass(frozen=True)
class Footprint:
    processes: int
    pool_tokens: int
    proportional_bytes: int
    """Too low if some other program that has loaded torch is running, since it takes a share of those pages."""
    resident_bytes: int
    """An upper bound whatever else is running: each process counts its shared pages in full."""


def measure_footprint(checkpoint: Checkpoint, workloads: Sequence[Workload]) -> Footprint:
    """Of a server that has served a batch of each workload, from a pool that just fits the longest request.

    That pool stays in the figure. Subtracting it would assume that all its pages had been touched.
    """
    block_size = Settings().kv_cache_tokens_per_block
    longest = max(workload.prompt_tokens + workload.output_tokens for workload in workloads)
    pool_tokens = -(-longest // block_size) * block_size
    rng = random.Random(0)
    with running_server(checkpoint.folder, f"--kv_cache_max_tokens={pool_tokens}") as server:
        for batch in map(Workload.warm_up, workloads):
            served.generate(server.grpc, batch, batch.prompts(rng, checkpoint.size("vocab_size")))
        usages = [process.memory_full_info() for process in server.processes()]
        ours = psutil.Process().memory_full_info()
    borrowed_bytes = ours.pss - ours.uss  # our share of Python's and NumPy's pages would be the server's without us
    return Footprint(
        processes=len(usages),
        pool_tokens=pool_tokens,
        proportional_bytes=sum(usage.pss for usage in usages) + borrowed_bytes,
        resident_bytes=sum(usage.rss for usage in usages),
    )
