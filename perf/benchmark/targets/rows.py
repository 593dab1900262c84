"""How many times as fast as each peer steadylm aims to be."""

from typing import NamedTuple

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
WORKLOAD_NAMES = ("W1", "W2", "W3")
MIN_ROUNDS = 3
"""A target is for the median of at least this many."""


class Row(NamedTuple):
    model: str
    precision: str
    ours: str
    peer: str
    """This and `ours` are contenders' names."""
    peer_title: str
    targets: tuple[float, float, float]
    """One for each of `WORKLOAD_NAMES`."""
    needs_bfloat16: bool = False
    """Whether it compares bfloat16 arithmetic. Where OpenVINO's default is float32, it would repeat the float32 row."""


ROWS = {
    1: Row("135M", "float32", "steadylm", "openvino-fp16-f32", "OpenVINO held to float32", (1.5, 1.4, 1.2)),
    2: Row("135M", "bfloat16", "steadylm-bf16", "openvino-fp16", "OpenVINO fp16, its defaults", (1.5, 1.4, 1.1), True),
    3: Row("135M", "int8", "steadylm-int8", "openvino-int8", "OpenVINO int8", (1.5, 1.5, 1.25)),
    4: Row("1.7B", "int8", "steadylm-int8", "openvino-int8", "OpenVINO int8", (1.7, 1.7, 1.7)),
    5: Row("1.7B", "int4", "steadylm-int4", "openvino-int4", "OpenVINO int4", (1.1, 1.25, 1.25)),
    6: Row("1.7B", "int4", "steadylm-int4", "llama.cpp-q4_0", "llama.cpp Q4_0", (1.1, 2, 2)),
}
