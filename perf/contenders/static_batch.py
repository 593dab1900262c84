"""`transformers.generate` in float32 on every core, with its default attention and KV cache.

The workloads suit it: lengths are equal, so no row is padded or waits for another, and it neither streams nor decodes.
"""

import contextlib
import functools
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from perf.contenders.interface import Contender, Generate
from perf.prompts import TokenIds
from perf.workloads import Workload
from steadylm.core.host import allowed_cores


@functools.cache
def _load(folder: Path) -> Any:
    import torch  # only in the worker: the benchmark's own process must hold no thread pool and share no pages
    import transformers

    torch.set_num_threads(allowed_cores())
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # In place of the checkpoint's own, which names end tokens and may sample.
    model.generation_config = transformers.GenerationConfig(do_sample=False)  # type: ignore[no-untyped-call]
    return model


def _generate(folder: Path, workload: Workload, prompts: Sequence[TokenIds]) -> None:
    import torch

    model = _load(folder)
    for batch in torch.tensor(prompts).split(workload.concurrency):
        with torch.inference_mode():
            output = model.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=workload.output_tokens)
        if (generated := output.shape[1] - workload.prompt_tokens) != workload.output_tokens:
            raise RuntimeError(f"asked transformers for {workload.output_tokens} tokens and got {generated}")


@contextlib.contextmanager
def _start(folder: Path) -> Iterator[Generate]:
    """The model loads in the first call, which is the warm-up."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda workload, prompts: worker.submit(_generate, folder, workload, prompts).result()


TRANSFORMERS = Contender("transformers.generate", _start)
