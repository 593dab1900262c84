"""steadylm end to end: a stream of text through the OpenAI gateway, Triton and the engine."""

import contextlib
import functools
from collections.abc import Iterator

from perf.benchmark.contenders.interface import Contender, Running
from perf.load.completions_client import run_load
from steadylm.checkpoint.checkpoint import Checkpoint
from tests.support.server import flags_for, running_server


def served(name: str, **settings: str) -> Contender:
    flags = flags_for(settings)

    @contextlib.contextmanager
    def start(checkpoint: Checkpoint) -> Iterator[Running]:
        with running_server(checkpoint.folder, *flags) as server:
            description = f"`{' '.join(['steadylm serve', *flags])}`, streaming text through the gateway and Triton"
            yield Running(description, functools.partial(run_load, server.gateway))

    return Contender(name, start)
