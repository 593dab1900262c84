"""What every compiled variant must satisfy. Several test files run these checks, so that xdist can share the work."""

from collections import Counter

import pytest

from perf.gpu.stub.launcher import CARDS
from tests.kernels.machine_code.compilers import report_of
from tests.kernels.machine_code.deployments import MATRICES

TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
MAX_SPILLED_BYTES = 512
STREAMING_KERNELS = {"_matmul", "_grouped_matmul", "_attend", "_merge", "_add_norm", "_activate", "_rope_and_store"}
"""The kernels that are bound by memory bandwidth."""


def assert_none(variants, is_faulty, detail):
    """`detail` is the field of the report that explains the fault."""
    faults = [
        f"{variant['label']}\n    in {variant['deployments'][0]}\n    {variant['cubin']}"
        f"\n    {detail}: {str(variant[detail])[:300]}"
        for variant in variants
        if is_faulty(variant)
    ]
    if faults:
        pytest.fail(f"{len(faults)} of {len(variants)} variants:\n" + "\n".join(faults), pytrace=False)


class VariantChecks:
    """A subclass names a key of `MATRICES` and a compiler."""

    matrix_name: str
    compiler: str

    @pytest.fixture(scope="class")
    @classmethod
    def report(cls):
        return report_of("compiling", cls.matrix_name, compiler=cls.compiler)

    @pytest.fixture
    def matrix(self):
        return MATRICES[self.matrix_name]

    @pytest.fixture
    def variants(self, report):
        assert any(variant["matrix_instructions"] for variant in report["variants"]), "No matmul was compiled."
        return report["variants"]

    def test_no_register_is_touched_while_a_wgmma_uses_it(self, variants):
        assert_none(variants, lambda variant: variant["hazards"], "hazards")

    def test_every_variant_spills_little(self, variants):
        assert_none(variants, lambda variant: variant["spilled_bytes"] > MAX_SPILLED_BYTES, "spilled_bytes")

    def test_no_inner_loop_spills(self, variants):
        assert_none(variants, lambda variant: variant["inner_loop_spills"], "inner_loop_spills")

    def test_every_variant_fits_in_shared_memory(self, variants, matrix):
        limit = CARDS[matrix.capability].shared_bytes
        assert_none(variants, lambda variant: variant["shared_bytes"] > limit, "shared_bytes")

    def test_nothing_compiles_after_start_up(self, report):
        assert not report["late"], "\n".join(report["late"])

    def test_no_kernel_waits_after_every_wgmma(self, variants):
        assert_none(variants, lambda variant: variant["is_serialized"], "is_serialized")

    def test_16_bit_matmuls_and_attention_use_tensor_cores(self, variants):
        matmuls = [variant for variant in variants if variant["has_dot"] and not variant["float32"]]
        assert_none(matmuls, lambda variant: not variant["matrix_instructions"], "matrix_instructions")

    def test_deterministic_variants_all_use_the_cards_own_matrix_instruction(self, variants, matrix):
        """Another instruction may sum in another order, and then the tile would change the answer.

        Heads of more than 128 features leave room for fewer rows than that instruction takes. Their attention may use
        another, because a layer has only one variant.
        """
        names, expected = {"_matmul", "_grouped_matmul", "_attend"}, [TENSOR_CORES[matrix.capability]]
        matmuls = [each for each in variants if each["name"] in names and each["deterministic"] and not each["float32"]]
        matmuls = [each for each in matmuls if each["name"] != "_attend" or each["head_size"] <= 128]
        assert_none(matmuls, lambda variant: variant["matrix_instructions"] != expected, "matrix_instructions")
        missing = names - {variant["name"] for variant in matmuls}
        assert matrix.only_matrix_kernels or not missing, f"No deterministic deployment launched {missing}."

    def test_deterministic_variants_fuse_no_multiply_with_an_add(self, variants):
        assert_none(variants, lambda variant: variant["deterministic"] and variant["fuses"], "fuses")

    def test_deterministic_attention_has_one_variant_for_each_kind_of_layer(self, variants, matrix):
        attention = (variant for variant in variants if variant["name"] in ("_attend", "_attend_mla"))
        counts = Counter(name for variant in attention for name in variant["deployments"])
        for deployment in matrix.deployments:
            assert not deployment.deterministic or counts[deployment.name] == deployment.attention_kinds, (
                deployment.name
            )

    def test_float32_never_goes_through_tensor_cores(self, variants):
        """Tensor cores would round the operands to TF32."""
        assert_none(variants, lambda each: each["float32"] and each["matrix_instructions"], "matrix_instructions")

    def test_the_streaming_kernels_load_16_bytes_at_a_time(self, variants, matrix):
        streaming = [variant for variant in variants if variant["name"] in STREAMING_KERNELS]
        assert_none(streaming, lambda variant: not variant["has_wide_loads"], "has_wide_loads")
        missing = STREAMING_KERNELS - {variant["name"] for variant in streaming}
        assert matrix.only_matrix_kernels or not missing, f"No deployment launched {missing}."


class HopperChecks(VariantChecks):
    matrix_name = "sm_90"

    def test_the_deployments_launch_every_kernel_of_the_backend(self, report):
        missing = set(report["kernels"]) - {variant["name"] for variant in report["variants"]}
        assert not missing, f"Add a deployment that launches {missing} to deployments.py."
