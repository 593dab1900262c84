"""Who takes part, and who is compared with whom."""

from perf.benchmark.contenders.local import engine, transformers
from perf.benchmark.contenders.openvino import openvino
from perf.benchmark.contenders.served import served
from perf.benchmark.contenders.vllm import vllm

SERVED = {"steadylm": {}, "steadylm-bf16": {"dtype": "bfloat16"}, "steadylm-int8": {"quantization": "int8"}}
"""The settings of our contenders, beyond the defaults."""

CONTENDERS = {
    contender.name: contender
    for contender in (  # in running order: those that are compared are neighbours
        engine("engine"),
        served("steadylm"),
        openvino("openvino-fp16", "fp16"),
        served("steadylm-bf16", **SERVED["steadylm-bf16"]),
        openvino("openvino-fp16-f32", "fp16", inference_precision="f32"),
        vllm("vllm"),
        transformers("transformers"),
        engine("engine-int8", **SERVED["steadylm-int8"]),
        served("steadylm-int8", **SERVED["steadylm-int8"]),
        openvino("openvino-int8", "int8"),
        openvino("openvino-int8-f32", "int8", inference_precision="f32"),
    )
}
DEFAULT_CONTENDERS = ("engine", "steadylm", "openvino-fp16", "engine-int8", "steadylm-int8", "openvino-int8")

PAIRS = (
    *(("steadylm", peer) for peer in ("openvino-fp16", "openvino-fp16-f32", "vllm", "transformers")),
    *(("steadylm-int8", peer) for peer in ("openvino-int8", "openvino-int8-f32")),
    ("steadylm-bf16", "openvino-fp16"),
    ("engine", "openvino-fp16"),
    ("engine-int8", "openvino-int8"),
    ("steadylm", "engine"),
    ("steadylm-int8", "engine-int8"),
)
"""The first of each is divided by the second. The last two show the cost of delivery."""
