"""The scan of machine code finds faults that were planted in real kernels, under both compilers."""

import functools
import re

import pytest

from perf.gpu import sass
from tests.kernels.machine_code.compilers import INSTALLED, OLDEST, report_of

both_compilers = pytest.mark.parametrize("compiler", sorted({OLDEST, INSTALLED}))


@functools.cache
def listings(compiler):
    return report_of("planted_faults", compiler=compiler)


def test_a_matmul_without_the_fence_is_flagged():
    """Later compilers may copy the operand before each wgmma, which avoids the hazard in this kernel."""
    hazards = sass.scan(listings(OLDEST)["unfenced"]).hazards
    assert {hazard.violation for hazard in hazards} == {"overwrites the register operand"}


@both_compilers
def test_the_same_matmul_with_the_fence_passes_until_its_waits_are_taken_out(compiler):
    listing = listings(compiler)["fenced"]
    assert sass.scan(listing) == sass.Findings([], [])
    hazards = sass.scan(re.sub(r"WARPGROUP\.DEPBAR[^;]*", "NOP", listing)).hazards
    assert "overwrites the register operand" in {hazard.violation for hazard in hazards}


@both_compilers
def test_a_loop_with_too_few_registers_is_flagged(compiler):
    spills = sass.scan(listings(compiler)["spilling"]).inner_loop_spills
    assert {instruction.opcode for instruction in spills} == {"LDL", "STL"}


@both_compilers
@pytest.mark.parametrize("kernel", ["unfenced", "spilling"])
def test_the_scan_and_nvdisasm_agree_on_what_each_instruction_writes(compiler, kernel):
    """Beside each instruction, nvdisasm draws a column for each register, with ^ or x where it is written."""
    listing = listings(compiler)["charts"][kernel]
    charts = dict(re.findall(r"/\*([0-9a-f]{4,})\*/.*?// \| *\d+ ([ :^vx]*)\|", listing))
    instructions = sass.Program(listing).instructions
    assert len(charts) > len(instructions) * 0.8  # the padding at the end has no chart
    for instruction in instructions:
        chart = charts.get(f"{instruction.address:04x}", "")
        written = {register for register, mark in enumerate(chart) if mark in "^x"}
        assert sass.registers_written(instruction) == written, instruction
