"""steadylm with its default settings, end to end: gRPC, Triton, the ensemble and the engine."""

import contextlib
import functools
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from perf.contenders.interface import Contender, Generate
from perf.prompts import TokenIds
from perf.server import running_server
from perf.stream import RequestFailed, Stream
from perf.workloads import Workload


def generate(address: str, workload: Workload, prompts: Sequence[TokenIds]) -> None:
    """Each client has a stream of its own, and sends the next prompt when its last is answered."""
    unsent = queue.SimpleQueue[TokenIds | None]()
    for prompt in (*prompts, *[None] * workload.concurrency):
        unsent.put(prompt)

    def client() -> None:
        with contextlib.closing(Stream(address)) as stream:
            while prompt := unsent.get():
                *_, last = stream.generate(prompt, workload.output_tokens)
                if last.input_tokens != workload.prompt_tokens or last.cached_tokens:
                    raise RequestFailed(f"expected {workload.prompt_tokens} input tokens, none cached, and got {last}")

    with ThreadPoolExecutor(workload.concurrency) as threads:
        for running in [threads.submit(client) for _ in range(workload.concurrency)]:
            running.result()


@contextlib.contextmanager
def _start(folder: Path) -> Iterator[Generate]:
    with running_server(folder) as server:
        yield functools.partial(generate, server.grpc)


STEADYLM = Contender("steadylm", _start)
