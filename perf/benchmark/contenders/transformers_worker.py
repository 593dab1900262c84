"""`transformers.generate` in float32 on every core, with its default attention and KV cache. Argument: the folder.

The workloads suit it: lengths are equal, so no row is padded or waits for another, and it neither streams nor decodes.
"""

import sys
from typing import Any

import torch
import transformers

from perf.benchmark.contenders.pipe import serve
from perf.load.closed_loop import Counts, Output, Request
from steadylm.system.host import allowed_cores


class StaticBatches:
    def __init__(self, model: Any) -> None:
        self._model, self._waiting = model, dict[int, Request]()

    def add(self, number: int, request: Request) -> None:
        self._waiting[number] = request

    def step(self) -> list[Output]:
        batch, self._waiting = self._waiting, {}
        prompts = torch.tensor([request.prompt for request in batch.values()])
        (wanted,) = {request.output_tokens for request in batch.values()}
        with torch.inference_mode():
            output = self._model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=wanted)
        # It echoes the prompts, so what it took in can be counted.
        echoed = (output[:, : prompts.shape[1]] == prompts).sum(1).tolist()
        return [
            Output(number, Counts(length, None, output.shape[1] - length))
            for number, length in zip(batch, echoed, strict=True)
        ]


def main() -> None:
    torch.set_num_threads(allowed_cores())
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    # In place of the checkpoint's own, which names end tokens and may sample.
    model.generation_config = transformers.GenerationConfig(do_sample=False)  # type: ignore[no-untyped-call]
    description = f"`generate` of transformers {transformers.__version__} in float32: static batches, not streamed"
    serve(description, lambda load: StaticBatches(model))


if __name__ == "__main__":
    main()
