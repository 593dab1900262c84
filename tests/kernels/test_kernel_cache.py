import resource
import shutil

import numba
import pytest

from steadylm.kernels.cpu.kernel_cache import KernelCache
from steadylm.kernels.cpu.simd import compiled


def triple(x):
    return 3 * x


def compilations(folder):
    """Runs `triple` for two types, as a new process would. Returns how many of them had to be compiled."""
    dispatcher = compiled(triple)
    assert isinstance(dispatcher._cache, KernelCache)
    dispatcher._cache = KernelCache(triple, folder)
    assert (dispatcher(2), dispatcher(0.5)) == (6, 1.5)
    assert dispatcher.signatures == [(numba.int64,), (numba.float64,)]
    return sum(dispatcher.stats.cache_misses.values())


DAMAGE = {
    "emptied": lambda data, other: b"",
    "truncated": lambda data, other: data[: len(data) // 2],
    "garbage": lambda data, other: data[::-1],
    "one bit of the machine code": lambda data, other: data.replace(b"\x7fELF", b"\x7fELG"),
    "another kernel's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_compiled_and_saved_again(tmp_path, damage):
    assert (compilations(tmp_path), compilations(tmp_path)) == (2, 0)
    file, other = tmp_path.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes(), other.read_bytes()))
    assert (compilations(tmp_path), compilations(tmp_path)) == (1, 0)


def test_kernels_work_when_they_cannot_be_saved(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # a write fails halfway, as on a full disk
    try:
        assert compilations(tmp_path) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(tmp_path.iterdir())
    shutil.rmtree(tmp_path)
    tmp_path.touch()
    assert compilations(tmp_path) == 2
