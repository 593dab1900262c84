"""OpenVINO GenAI's ContinuousBatchingPipeline. Arguments: the exported model, its description, and a precision."""

import ctypes
import functools
import itertools
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from perf.benchmark.contenders.pipe import serve
from perf.load.closed_loop import Counts, Load, Output, Request

_CHOICES = (
    "INFERENCE_PRECISION_HINT",
    "KV_CACHE_PRECISION",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "INFERENCE_NUM_THREADS",
)


class PipelineStepper:
    def __init__(self, pipeline: Any, ids: Iterator[int]) -> None:
        self._pipeline, self._ids = pipeline, ids
        self._handles: dict[int, Any] = {}
        self._generated = Counter[int]()

    def add(self, number: int, request: Request) -> None:
        config = genai.GenerationConfig(max_new_tokens=request.output_tokens, ignore_eos=True, do_sample=False)
        prompt = openvino.Tensor(np.array([request.prompt], np.int64))
        self._handles[number] = self._pipeline.add_request(next(self._ids), prompt, config)

    def step(self) -> Iterator[Output]:
        self._pipeline.step()
        for number, handle in list(self._handles.items()):
            before = self._generated[number]
            while handle.can_read():
                self._generated[number] += sum(len(output.generated_ids) for output in handle.read().values())
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del self._handles[number]
                yield Output(
                    number, Counts(handle.get_perf_metrics().get_num_input_tokens(), None, self._generated[number])
                )
            elif self._generated[number] > before:
                yield Output(number)


@functools.cache
def _open(folder: str, precision: str, prefix_caching: bool) -> Any:
    config = genai.SchedulerConfig()
    config.enable_prefix_caching = prefix_caching
    properties = {} if precision == "default" else {"INFERENCE_PRECISION_HINT": precision}
    return genai.ContinuousBatchingPipeline(folder, config, "CPU", properties)


def _choices(folder: str, precision: str) -> str:
    """What it has chosen for this model on this CPU. Only its log tells, so the pipeline is opened with that on."""
    standard_output = os.dup(1)
    with tempfile.TemporaryFile("w+") as log:
        os.environ["OPENVINO_LOG_LEVEL"] = "4"
        os.dup2(log.fileno(), 1)
        _open(folder, precision, False)
        ctypes.CDLL(None).fflush(None)
        os.dup2(standard_output, 1)
        del os.environ["OPENVINO_LOG_LEVEL"]
        log.seek(0)
        properties = dict(re.findall(r"(\w+): (\S+)", log.read()))
    return ", ".join(f"{name.lower()} {properties[name]}" for name in _CHOICES)


def main() -> None:
    (folder, weights, precision), ids = sys.argv[1:4], itertools.count()

    def stepper_for(load: Load) -> PipelineStepper:
        """Prefix caching is off by default, and is turned on only where it gains."""
        return PipelineStepper(_open(folder, precision, any(each.reusable_tokens for each in load.requests)), ids)

    version = metadata.version("openvino-genai")
    serve(f"OpenVINO GenAI {version} in process, {weights}; {_choices(folder, precision)}", stepper_for)


if __name__ == "__main__":
    main()
