"""bfloat16, int8 and int4 give the same bits with every instruction set.

This machine runs the instruction sets that it has. For the others, the kernels keep their layout, tiles and choice of
instructions, and each x86 instruction is spelled out in plain LLVM IR. They are also compiled for real processors.
"""

import json
import os
import re
import subprocess
import sys

import pytest

from perf.same_bits.instruction_sets import AVX, AVX2, AVX512, ZEN_4, numba_target
from tests.kernels.other_processors import digests

pytestmark = [pytest.mark.long, pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86 extensions")]


def run(cache, *arguments, cpu, features):
    target = numba_target(cpu, features)
    command = [sys.executable, "-m", "tests.kernels.other_processors", *arguments]
    result = subprocess.run(
        command, env=os.environ | target | {"XDG_CACHE_HOME": str(cache)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("action", "emulated", "features"),
    [("with-attention", ZEN_4, AVX2), ("matmuls", AVX512, AVX2), ("matmuls", "", AVX)],
    ids=["vnni and bfloat16", "avx-512 alone", "no x86 dot products"],
)
def test_another_instruction_set_gives_this_ones_bits(tmp_path, action, emulated, features):
    theirs = run(tmp_path, action, *emulated.split(), cpu="x86-64", features=features)
    assert theirs == digests(action == "with-attention")


@pytest.mark.parametrize(
    ("cpu", "features", "register", "instructions"),
    [
        ("znver4", ZEN_4, "zmm", ("vpdpbusd", "vpdpbusd", "vdpbf16ps", "vpdpwssd")),
        ("skylake-avx512", AVX512, "zmm", ("vpmaddubsw", "vpmaddubsw", "vfmadd...ps", "vpmaddwd")),
        ("alderlake", f"{AVX2} avxvnni", "ymm", ("vpdpbusd", "vpdpbusd", "vfmadd...ps", "vpdpwssd|vpmaddwd")),
    ],
    ids=["zen 4", "skylake", "alder lake"],
)
def test_the_microkernels_compile_to_a_processors_own_instructions(tmp_path, cpu, features, register, instructions):
    code = run(tmp_path, "compile", cpu=cpu, features=features)
    for name, instruction in zip(("int8", "int4", "bfloat16", "int16"), instructions, strict=True):
        assert re.search(rf"({instruction})\s.*%{register}", code[name]), name
        assert "vpmulld" not in code[name], name
