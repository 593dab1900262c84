import pytest
import torch

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.config.settings import Settings
from steadylm.engine.builder import load_engine
from steadylm.engine.precision_notices import cpu_precision_notices
from steadylm.kernels.cpu import backend

PLAIN, BFLOAT16 = [torch.bfloat16], {"dtype": "bfloat16"}
HINT, NO_UNIT = "--dtype bfloat16 would", "no faster"


@pytest.mark.parametrize(
    ("has_unit", "settings", "weights", "expected"),
    [
        (True, {}, PLAIN, [HINT]),
        (False, {}, PLAIN, []),
        (True, BFLOAT16, PLAIN, []),
        (False, BFLOAT16, PLAIN, [NO_UNIT]),
        (True, {"quantization": "int8"}, PLAIN, []),
        (True, {"quantization": "int8", **BFLOAT16}, PLAIN, ["Ignoring dtype bfloat16"]),
        (False, {"quantization": "int4", **BFLOAT16}, PLAIN, ["Ignoring dtype bfloat16"]),
        (True, {}, [*PLAIN, "fp8"], []),
        (True, {}, [*PLAIN, "int4"], ["--quantization int4 would"]),
        (False, {}, [*PLAIN, "int8"], ["--quantization int8 would"]),
        (False, BFLOAT16, [*PLAIN, "int4"], [NO_UNIT, "--quantization int4 would"]),
        (True, {"quantization": "int4"}, [*PLAIN, "int4"], []),
        (True, {"kernels": "reference"}, [*PLAIN, "int4"], []),
        (True, {"kernels": "reference", **BFLOAT16}, PLAIN, ["Ignoring dtype bfloat16"]),
    ],
)
def test_a_line_is_shown_only_where_it_is_true(monkeypatch, has_unit, settings, weights, expected):
    monkeypatch.setattr(backend, "HAS_BFLOAT16_UNIT", has_unit)
    lines = cpu_precision_notices(Settings(**settings), weights)
    assert all(part in line for part, line in zip(expected, lines, strict=True))


def test_an_engine_shows_the_line_as_it_starts(monkeypatch, tiny_model):
    monkeypatch.setattr(backend, "HAS_BFLOAT16_UNIT", True)
    lines = []
    builder, _ = load_engine(Checkpoint.open(tiny_model), Settings(device="cpu", kv_cache_max_tokens=64), lines.append)
    assert sum(HINT in line for line in lines) == 1
    assert builder.weight_formats
