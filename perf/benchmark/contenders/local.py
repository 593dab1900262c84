"""The contenders that run in a worker on this project's own packages."""

import json
import sys

from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.process import running_worker


def engine(name: str, **settings: str) -> Contender:
    return Contender(
        name,
        lambda checkpoint: running_worker(sys.executable, "engine_worker", checkpoint.folder, json.dumps(settings)),
    )


def transformers(name: str) -> Contender:
    return Contender(
        name, lambda checkpoint: running_worker(sys.executable, "transformers_worker", checkpoint.folder), streams=False
    )
