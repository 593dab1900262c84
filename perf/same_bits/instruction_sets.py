"""How this machine runs each instruction set's kernels. It uses its own processor wherever that has the instructions.

- NEON on x86: the whole engine runs on an aarch64 Python under qemu, which `scripts/setup-arm` installs.
- AVX2 or AVX-512 without the hardware: the kernels keep that set's layouts, tiles and choice of instructions, and
  `x86_emulation.py` spells out each instruction. qemu has no AVX-512.
"""

import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import Literal

from steadylm.system.host import cache_folder

InstructionSet = Literal["avx2", "avx512", "neon"]

AVX = "avx fma f16c"
AVX2, AVX512 = f"{AVX} avx2", f"{AVX} avx2 avx512f avx512bw avx512vl avx512dq"
ZEN_4 = f"{AVX512} avx512vnni avx512bf16"
"""LLVM's names for the features."""

HOST_PYTHON = "SAME_BITS_HOST_PYTHON"
"""This variable is set under qemu. It names the Python that compiles the kernels."""
_ARM_CPU, _ARM_FEATURES = "neoverse-n1", "neon fp-armv8 lse crc fullfp16 dotprod"  # as in Graviton 2 and Ampere Altra


def _host_instruction_set() -> InstructionSet:
    if platform.machine() == "aarch64":
        return "neon"
    return "avx512" if "avx512bw" in Path("/proc/cpuinfo").read_text() else "avx2"


HOST = _host_instruction_set()


def _is_native(instruction_set: InstructionSet) -> bool:
    return instruction_set == HOST or (instruction_set, HOST) == ("avx2", "avx512")


def describe(instruction_set: InstructionSet) -> str:
    name = {"avx2": "AVX2", "avx512": "AVX-512", "neon": "NEON"}[instruction_set]
    if _is_native(instruction_set):
        return f"{name} on this processor"
    return f"{name} under qemu" if instruction_set == "neon" else f"{name}'s layouts, with its instructions emulated"


def numba_target(cpu: str, features: str) -> dict[str, str]:
    return {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(f"+{each}" for each in features.split())}


def python_for(instruction_set: InstructionSet) -> tuple[list[str], dict[str, str]]:
    """Returns the command that starts a Python for these kernels, and the variables that it needs."""
    if instruction_set == HOST:
        return [sys.executable], {}
    if _is_native(instruction_set):
        return [sys.executable], numba_target("haswell", AVX2) | {"ATEN_CPU_CAPABILITY": "avx2"}
    if instruction_set != "neon":  # numba's target is still this processor, so these kernels need a cache of their own
        emulation = hashlib.sha256(Path(__file__).with_name("x86_emulation.py").read_bytes()).hexdigest()[:16]
        return [sys.executable], {"XDG_CACHE_HOME": str(cache_folder("same-bits", f"{instruction_set}-{emulation}"))}
    folder = cache_folder("arm")
    if not (folder / "installed").exists():
        raise FileNotFoundError("NEON needs qemu and an aarch64 Python on this machine. Run scripts/setup-arm.")
    command = [str(folder / "qemu"), "-cpu", _ARM_CPU, "-L", str(folder / "root"), str(folder / "root/usr/bin/python3")]
    return command, numba_target(_ARM_CPU, _ARM_FEATURES) | {HOST_PYTHON: sys.executable}


def prepare_kernels(instruction_set: InstructionSet) -> None:
    """The Python that `python_for` has described must call this before it imports the kernels."""
    assert "steadylm.kernels.cpu.simd" not in sys.modules
    if host_python := os.environ.get(HOST_PYTHON):
        from perf.same_bits.cross_compiler import compile_on_host

        compile_on_host(host_python)
    elif not _is_native(instruction_set):
        from perf.same_bits.x86_emulation import emulate

        emulate((ZEN_4 if instruction_set == "avx512" else AVX2).split())
