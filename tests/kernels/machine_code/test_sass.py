"""The scan of machine code, on small listings. `test_compiling.py` runs it on what the compiler makes."""

import pytest

from perf.gpu import sass

WGMMA = "HGMMA.64x16x16.F32.BF16 R24, R48, gdesc[UR8], R24"
"""This wgmma reads R48 to R51, and accumulates in R24 to R31."""
COMMITTED = f"{WGMMA}, gsb0"
OTHER_GROUP = "HGMMA.64x16x16.F32.BF16 R24, R52, gdesc[UR8], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_ALL_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
OVERWRITE = "MOV R50, R2"


def listing(*lines):
    """Formats instructions as nvdisasm prints them. A line that ends in a colon is a label."""
    return "\n".join(
        line if line.endswith(":") else f"        /*{16 * index:04x}*/    {line} ;" for index, line in enumerate(lines)
    )


def without_address(instruction):
    return str(instruction).partition(" ")[2]


def hazards(*lines):
    return [without_address(hazard.instruction) for hazard in sass.scan(listing(*lines)).hazards]


def spills(*lines):
    return [without_address(instruction) for instruction in sass.scan(listing(*lines)).inner_loop_spills]


@pytest.mark.parametrize("kind", ["HGMMA.64x16x16.F32.BF16", "QGMMA.64x16x32.F32.E4M3.E4M3", "IGMMA.64x16x32.S8.S8"])
def test_an_operand_is_safe_to_overwrite_only_after_the_wait(kind):
    wgmma = f"{kind} R24, R48, gdesc[UR8], R24, gsb0"
    assert hazards(wgmma, OVERWRITE, WAIT_FOR_ALL) == [OVERWRITE]
    assert hazards(OVERWRITE, wgmma, WAIT_FOR_ALL, OVERWRITE) == []


def test_a_wait_retires_all_but_the_latest_groups():
    assert hazards(COMMITTED, WAIT_FOR_ALL_BUT_ONE, OVERWRITE) == [OVERWRITE]
    assert hazards(COMMITTED, OTHER_GROUP, WAIT_FOR_ALL_BUT_ONE, OVERWRITE, "MOV R52, R2") == ["MOV R52, R2"]
    assert hazards(WGMMA, OTHER_GROUP, WAIT_FOR_ALL_BUT_ONE, OVERWRITE) == [OVERWRITE]  # these two form one group


def test_a_wait_does_not_retire_what_was_never_committed():
    assert hazards(WGMMA, WAIT_FOR_ALL, OVERWRITE) == [OVERWRITE]
    assert hazards(WGMMA, "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0", WAIT_FOR_ALL, OVERWRITE) == []


def test_a_hazard_is_found_in_the_next_iteration_of_every_loop():
    def loop(label, overwrite):
        return f"{label}:", overwrite, COMMITTED, WAIT_FOR_ALL_BUT_ONE, f"@P0 BRA `({label})", WAIT_FOR_ALL

    assert hazards(*loop(".L_x_0", OVERWRITE), *loop(".L_x_1", "MOV R49, R2")) == [OVERWRITE, "MOV R49, R2"]


def test_a_hazard_is_found_after_the_loop():
    assert hazards(".L_x_0:", COMMITTED, "@P0 BRA `(.L_x_0)", OVERWRITE, WAIT_FOR_ALL) == [OVERWRITE]


@pytest.mark.parametrize("branch", ["@P0 BRA `(.L_x_0)", "BRA.U !UP0, `(.L_x_0)", "@P0 CALL.REL.NOINC `(.L_x_0)"])
def test_both_ways_out_of_a_branch_are_followed(branch):
    assert hazards(COMMITTED, branch, WAIT_FOR_ALL, ".L_x_0:", OVERWRITE) == [OVERWRITE]
    assert hazards(COMMITTED, branch, OVERWRITE, ".L_x_0:", WAIT_FOR_ALL) == [OVERWRITE]


def test_code_that_the_wgmma_does_not_lead_to_is_safe():
    assert hazards(COMMITTED, "BRA `(.L_x_0)", OVERWRITE, ".L_x_0:", WAIT_FOR_ALL) == []
    assert hazards(COMMITTED, "EXIT", OVERWRITE) == []
    assert hazards(COMMITTED, "@P0 EXIT", OVERWRITE) == [OVERWRITE]


def test_the_path_with_the_fewest_commits_decides():
    for arms in [(OTHER_GROUP, "NOP"), ("NOP", OTHER_GROUP)]:
        branches = "@P0 BRA `(.L_x_0)", arms[0], "BRA `(.L_x_1)", ".L_x_0:", arms[1], ".L_x_1:"
        assert hazards(COMMITTED, *branches, WAIT_FOR_ALL_BUT_ONE, OVERWRITE) == [OVERWRITE]


def test_a_wait_under_a_predicate_is_no_protection():
    assert hazards(COMMITTED, f"@P0 {WAIT_FOR_ALL}", OVERWRITE) == [OVERWRITE]


@pytest.mark.parametrize(
    "instruction",
    [
        "LDS.128 R48, [R2]",
        "LDSM.16.M88.4 R48, [R2]",
        "IMAD.WIDE R50, R2, 0x2, R4",
        "SHFL.BFLY PT, R51, R2, 0x1, 0x1f",
        "LOP3.LUT P0, R48, R2, 0x1, RZ, 0xc0, !PT",
        "HGMMA.64x64x16.F32.BF16 R32, gdesc[UR4], RZ, !UPT",
        "MOV R31, R2",
        "FMUL R2, R3, -R31.reuse",
        "STS.128 [R2], R28",
        "HGMMA.64x16x16.F32.BF16 R64, R28, gdesc[UR4], R64",
    ],
)
def test_these_conflict_with_an_unfinished_wgmma(instruction):
    assert hazards(COMMITTED, instruction) == [instruction]


@pytest.mark.parametrize(
    "instruction",
    [
        "LDS.128 R44, [R48]",
        "MOV R52, R48",
        "MOV R32, R23",
        "STS [R48], R49",
        "ISETP.NE.AND P0, PT, R48, RZ, PT",
        "R2UR UR48, R48",
        "UMOV UR24, UR48",
        "WARPSYNC R48",
        "@!PT LDS R48, [RZ]",
        OTHER_GROUP,
    ],
)
def test_these_do_not(instruction):
    assert hazards(COMMITTED, instruction) == []


def test_operands_in_shared_memory_hold_no_register():
    assert hazards("HGMMA.64x16x16.F32.BF16 R24, gdesc[UR48], R24, gsb0", OVERWRITE) == []


def test_a_kernel_is_serialized_if_no_two_wgmmas_overlap():
    assert sass.scan(listing(COMMITTED, WAIT_FOR_ALL, OTHER_GROUP, WAIT_FOR_ALL)).is_serialized
    assert not sass.scan(listing(WGMMA, OTHER_GROUP, WAIT_FOR_ALL)).is_serialized
    assert not sass.scan(listing(OVERWRITE)).is_serialized


def test_spills_count_in_inner_loops_only():
    inner = ".L_x_1:", "LDL.LU R2, [R1]", "STL.64 [R1+0x8], R4", "@P0 BRA `(.L_x_1)"
    outer = ".L_x_0:", "LDL R3, [R1]", *inner, "STL [R1], R3", "@P1 BRA `(.L_x_0)"
    assert spills("STL [R1], R0", *outer, "LDL R0, [R1]", "EXIT") == list(inner[1:3])


def test_a_spin_on_a_barrier_does_not_hide_the_main_loop():
    spin = ".L_x_1:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR4], R2", "@!P0 BRA `(.L_x_1)"
    assert spills(".L_x_0:", *spin, "LDL R3, [R1]", COMMITTED, "@P1 BRA `(.L_x_0)") == ["LDL R3, [R1]"]


def test_loops_follow_branches_and_not_addresses():
    cold_block = "EXIT", ".L_x_2:", "LDL R3, [R1]", "BRA `(.L_x_1)"
    assert spills("@P0 BRA `(.L_x_2)", ".L_x_1:", "STL [R1], R3", *cold_block) == []
    assert spills(".L_x_0:", "@P0 BRA `(.L_x_2)", ".L_x_1:", "@P1 BRA `(.L_x_0)", *cold_block) == ["LDL R3, [R1]"]


@pytest.mark.parametrize("text", ["", "mov.b32 %r1, %r2;", listing("BRX R2 -0x10"), listing("BRA 0x40")])
def test_a_listing_that_cannot_be_followed_is_refused(text):
    with pytest.raises(ValueError, match=r"no instruction|cannot tell"):
        sass.scan(text)
