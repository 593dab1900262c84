"""Who takes part, and who is compared with whom."""

from perf.benchmark.contenders.interface import Contender
from perf.benchmark.contenders.llama_cpp import LlamaCpp, llama_server
from perf.benchmark.contenders.local import engine, transformers
from perf.benchmark.contenders.openvino import openvino
from perf.benchmark.contenders.served import served
from perf.benchmark.contenders.vllm import vllm

SERVED = {
    "steadylm": {},
    "steadylm-bf16": {"dtype": "bfloat16"},
    "steadylm-int8": {"quantization": "int8"},
    "steadylm-int4": {"quantization": "int4"},
}
"""The settings of our contenders, beyond the defaults."""


def roster(llama: LlamaCpp) -> dict[str, Contender]:
    """By name, in running order. Those that are compared are neighbours."""
    contenders = (
        engine("engine"),
        openvino("openvino-fp16-f32", "fp16", inference_precision="f32"),
        served("steadylm"),
        openvino("openvino-fp16", "fp16"),
        served("steadylm-bf16", **SERVED["steadylm-bf16"]),
        vllm("vllm"),
        transformers("transformers"),
        engine("engine-int8", **SERVED["steadylm-int8"]),
        served("steadylm-int8", **SERVED["steadylm-int8"]),
        openvino("openvino-int8", "int8"),
        openvino("openvino-int8-f32", "int8", inference_precision="f32"),
        llama_server("llama.cpp-q8_0", llama, "Q8_0"),
        engine("engine-int4", **SERVED["steadylm-int4"]),
        openvino("openvino-int4", "int4"),
        served("steadylm-int4", **SERVED["steadylm-int4"]),
        llama_server("llama.cpp-q4_0", llama, "Q4_0"),
    )
    return {contender.name: contender for contender in contenders}


CONTENDER_NAMES = tuple(roster(LlamaCpp(None)))
DEFAULT_CONTENDERS = ("engine", "steadylm", "openvino-fp16", "engine-int8", "steadylm-int8", "openvino-int8")

PAIRS = (
    *(("steadylm", peer) for peer in ("openvino-fp16", "openvino-fp16-f32", "vllm", "transformers")),
    *(("steadylm-int8", peer) for peer in ("openvino-int8", "openvino-int8-f32", "llama.cpp-q8_0")),
    *(("steadylm-int4", peer) for peer in ("openvino-int4", "llama.cpp-q4_0")),
    ("steadylm-bf16", "openvino-fp16"),
    ("engine", "openvino-fp16"),
    ("engine-int8", "openvino-int8"),
    ("steadylm", "engine"),
    ("steadylm-int8", "engine-int8"),
    ("steadylm-int4", "engine-int4"),
)
"""The first of each is divided by the second. The last three show the cost of delivery."""
