"""The table's columns: instruction sets, thread counts and ways to use several ranks."""

from dataclasses import dataclass

from perf.same_bits.instruction_sets import HOST, InstructionSet, describe, python_for
from perf.same_bits.rows import Row

_PLAIN_LIBRARIES = {
    "ATEN_CPU_CAPABILITY": "default",
    "NPY_DISABLE_CPU_FEATURES": "AVX2 FMA3 AVX512F AVX512CD AVX512_SKX",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
}


@dataclass(frozen=True)
class Column:
    instruction_set: InstructionSet = HOST
    threads: int = 1
    """Of each rank."""
    tp_size: int = 1
    ep_size: int = 1
    attention_dp: bool = False
    plain_libraries: bool = False
    """Whether torch, NumPy and libm take the code paths for an x86 processor without AVX2 and FMA."""
    is_default: bool = True

    def python(self) -> tuple[list[str], dict[str, str]]:
        """Returns the command that starts this column's Python, and the variables that it needs."""
        command, variables = python_for(self.instruction_set)
        return command, variables | (_PLAIN_LIBRARIES if self.plain_libraries else {})

    @property
    def settings(self) -> dict[str, int | bool]:
        sizes = {"threads": self.threads * self.tp_size, "tp_size": self.tp_size, "ep_size": self.ep_size}
        return sizes | {"enable_attention_dp": self.attention_dp}

    def applies_to(self, row: Row) -> bool:
        if row.is_pooling:
            return self.tp_size == 1
        return self.ep_size == 1 or row.has_experts or self.attention_dp

    def __str__(self) -> str:
        sizes = {"threads": self.threads, "tp_size": self.tp_size, "ep_size": self.ep_size}
        parts = [describe(self.instruction_set), *(f"{name} {size}" for name, size in sizes.items() if size > 1)]
        if self.attention_dp:
            parts.append("enable_attention_dp")
        if self.plain_libraries:
            parts.append("the plainest code paths of torch, NumPy and libm")
        return ", ".join(parts)


COLUMNS = {
    "avx2": Column("avx2"),
    "avx512": Column("avx512"),
    "neon": Column("neon"),
    "plain-libs": Column(plain_libraries=True),
    "threads3": Column(threads=3),
    "tp2": Column(tp_size=2),
    "tp3": Column(tp_size=3),
    "ep3": Column(tp_size=3, ep_size=3),
    "dp2-ep2": Column(tp_size=2, ep_size=2, attention_dp=True),
    "tp6-ep2": Column(tp_size=6, ep_size=2, is_default=False),
    "avx512-tp2": Column("avx512", tp_size=2, is_default=False),
    "neon-threads3": Column("neon", threads=3, is_default=False),
    "neon-tp2": Column("neon", tp_size=2, is_default=False),
}
