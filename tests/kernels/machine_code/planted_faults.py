"""Compiles small kernels with known faults for sm_90, and writes their listings. They show that the scan can fail.

Run as `python -m tests.kernels.machine_code.planted_faults --json FILE`, without TRITON_INTERPRET.
"""

import argparse
import json
import os
from pathlib import Path

import triton
import triton.language as tl

from perf.gpu import sass
from perf.gpu.stub import launcher
from steadylm.kernels.cuda.language import dot
from tests.kernels.machine_code.compilers import OLDEST_FOLDER


@triton.jit
def _fp8_matmul(weights, x, out, depth, FENCED: tl.constexpr, TOKENS: tl.constexpr):
    """The weights are converted in registers, as quantized ones are, so the wgmma reads them from there."""
    row, token = tl.arange(0, 64), tl.arange(0, TOKENS)
    sums = tl.zeros((64, TOKENS), tl.float32)
    for start in range(0, depth, 64):
        left = tl.load(weights + row[:, None] * depth + start + row[None, :]).to(tl.float32).to(tl.bfloat16)
        right = tl.load(x + token[None, :] * depth + start + row[:, None])
        sums = dot(left, right, sums) if FENCED else tl.dot(left, right, sums)
    tl.store(out + row[:, None] * TOKENS + token[None, :], sums * 2)


@triton.jit
def _column_sums(x, out, rows, COLUMNS: tl.constexpr):
    column = tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    for row in range(rows):
        sums += tl.load(x + row * COLUMNS + column)
    tl.store(out + column, sums)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", type=Path, required=True)
    path = parser.parse_args().json
    launcher.install(90, compiles=True)
    fp8, bfloat16, float32 = (triton.MockTensor(dtype) for dtype in (tl.float8e4nv, tl.bfloat16, tl.float32))

    def matmul(fenced):
        return _fp8_matmul.warmup(fp8, bfloat16, float32, 4096, FENCED=fenced, TOKENS=64, grid=(1,))

    kernels = {
        "unfenced": matmul(fenced=False),
        "fenced": matmul(fenced=True),
        "spilling": _column_sums.warmup(float32, float32, 4096, COLUMNS=8192, maxnreg=32, grid=(1,)),
    }
    report = {name: sass.disassemble(each.asm["cubin"]) for name, each in kernels.items()}
    if OLDEST_FOLDER.is_dir():  # triton 3.7's nvdisasm cannot chart the registers of its own cubins for sm_90
        os.environ["TRITON_NVDISASM_PATH"] = str(OLDEST_FOLDER / "triton/backends/nvidia/bin/nvdisasm")
    charts = {name: sass.disassemble(each.asm["cubin"], "-plr", "-lrm", "narrow") for name, each in kernels.items()}
    path.write_text(json.dumps({"triton": triton.__version__, "charts": charts, **report}))


if __name__ == "__main__":
    main()
