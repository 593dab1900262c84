"""steadylm end to end: a stream of text through the OpenAI gateway, Triton and the engine."""

import contextlib
import functools
from collections.abc import Iterator

from perf.completions import run_load
from perf.contenders.interface import Contender, Running
from perf.server import flags_for, running_server
from steadylm.core.checkpoint import Checkpoint


def served(name: str, **settings: str) -> Contender:
    flags = flags_for(settings)

    @contextlib.contextmanager
    def start(checkpoint: Checkpoint) -> Iterator[Running]:
        with running_server(checkpoint.folder, *flags) as server:
            description = f"`{' '.join(['steadylm serve', *flags])}`, streaming text through the gateway and Triton"
            yield Running(description, functools.partial(run_load, server.gateway))

    return Contender(name, start)
