"""steadylm's engine alone. Arguments: the model's folder, and settings as JSON."""

import gc
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from perf.benchmark.contenders.pipe import serve
from perf.load.closed_loop import Counts, Output, Request
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.engine import Engine
from steadylm.protocol.outputs import NO_TOKEN
from steadylm.protocol.request import SamplingParams, SequenceRequest


class EngineStepper:
    def __init__(self, engine: Engine, ids: Iterator[int]) -> None:
        self._engine, self._ids = engine, ids
        self._numbers: dict[int, int] = {}
        self._prompts: dict[int, tuple[int, int]] = {}  # by sequence: its tokens, and those of them that were cached
        self._generated = Counter[int]()

    def add(self, number: int, request: Request) -> None:
        sequence_id, sampling = (
            next(self._ids),
            SamplingParams(max_tokens=request.output_tokens, seed=0, detect_loops=False),
        )
        self._numbers[sequence_id] = number
        self._engine.scheduler.add(SequenceRequest(sequence_id, sequence_id, 0, request.prompt, sampling))

    def step(self) -> Iterator[Output]:
        plan = self._engine.schedule()
        for sequence_id, cached_tokens in plan.admitted():
            length = len(self._engine.scheduler.sequences[sequence_id].tokens)
            self._prompts.setdefault(sequence_id, (length, cached_tokens))  # a preempted one starts again
        for output in self._engine.execute(plan).outputs:
            sequence_id = output.sequence_id
            self._generated[sequence_id] += output.token != NO_TOKEN
            counts = Counts(*self._prompts[sequence_id], self._generated[sequence_id]) if output.finish_reason else None
            yield Output(self._numbers[sequence_id], counts)


def main() -> None:
    torch.set_grad_enabled(False)
    checkpoint, settings = Checkpoint.open(Path(sys.argv[1])), Settings(**json.loads(sys.argv[2]))
    (loaded, engine), ids = load_engine(checkpoint, settings, print), itertools.count()
    gc.freeze()  # as the server's engine does
    kv_dtype = str(loaded.kv_dtype).removeprefix("torch.")
    serve(f"steadylm's engine alone, giving token ids; KV cache in {kv_dtype}", lambda load: EngineStepper(engine, ids))


if __name__ == "__main__":
    main()
