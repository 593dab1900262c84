"""Finding a tritonserver, and the environment in which its Python backend can import steadylm."""

import contextlib
import ctypes.util
import hashlib
import importlib.metadata
import importlib.util
import ipaddress
import os
import re
import resource
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import click

from steadylm.core.errors import SetupError
from steadylm.core.host import cache_folder

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STACK_BYTES = 512 * 2**20  # of address space; only what is used becomes resident
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class TritonServer:
    binary: Path
    backends: Path | None
    """None leaves it to the server's own default."""
    embedded: bool

    def command(self, args: Iterable[str]) -> list[str]:
        """Triton takes the last of a repeated option, so `args` can override ours."""
        return [str(self.binary), *([f"--backend-directory={self.backends}"] if self.backends else []), *args]

    @property
    def environment(self) -> dict[str, str]:
        """The stub takes its packages from the first python3 on PATH, and needs that Python's shared library."""
        firsts = {"PATH": str(Path(sys.executable).parent), "LD_LIBRARY_PATH": str(_python_libraries())}
        return os.environ | {
            name: os.pathsep.join(filter(None, [first, os.environ.get(name)])) for name, first in firsts.items()
        }


def _python_libraries() -> Path:
    """A folder of links to libpython, and to the C++ runtime beside it, which a conda Python's extensions need.

    Python's own LIBDIR must not go on LD_LIBRARY_PATH. It is often /usr/lib/x86_64-linux-gnu, where NVIDIA's container
    runtime mounts the host's libcuda, which would then outrank an image's forward-compatible one. Last place on the
    path would not do either, since the whole path outranks ld.so.conf.
    """
    libdir = Path(sysconfig.get_config_var("LIBDIR"))
    patterns = (f"libpython{_PYTHON}*.so*", "libstdc++.so.6", "libgcc_s.so.1")
    folder = _plain_cache_folder("libraries", libdir)
    _link_into(folder, (file for pattern in patterns for file in libdir.glob(pattern)))
    return folder


def _plain_cache_folder(kind: str, source: Path) -> Path:
    """A folder for links to the files of `source`. Its path is safe in a shell command and in a list of paths."""
    folder = cache_folder(kind, hashlib.sha256(bytes(source)).hexdigest()[:16])
    return folder if is_plain(folder) and os.pathsep not in str(folder) else Path(tempfile.mkdtemp(prefix="steadylm-"))


def _link_into(folder: Path, files: Iterable[Path]) -> None:
    folder.mkdir(exist_ok=True)
    for file in files:
        with contextlib.suppress(FileExistsError):
            (folder / file.name).symlink_to(file)


def enlarge_stacks() -> None:
    """For this process's next program. Triton's HTTP library copies a form-encoded body, which is what `curl -d`
    sends, onto its thread's stack twice; so with the usual 8 MB, a body of 4 MB crashes the server."""
    _, hard = resource.getrlimit(resource.RLIMIT_STACK)
    soft = _STACK_BYTES if hard == resource.RLIM_INFINITY else min(_STACK_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))


def is_plain(path: Path | str) -> bool:
    """Triton 2.51 puts its stubs' paths into a shell command unquoted, and then waits for them for ever."""
    return not re.search(r"""[\s"'`$&|;<>()\\*?]""", str(path))


def find_tritonserver() -> TritonServer:
    """One installed on the machine if it can run our Python, as it will be newer than the embedded one."""
    if found := shutil.which("tritonserver") or shutil.which("/opt/tritonserver/bin/tritonserver"):
        binary = Path(found).resolve()
        backends = binary.parent.parent / "backends"
        python = _stub_python(backends / "python" / _STUB)
        if python in (None, _PYTHON):
            return TritonServer(binary, backends if python else None, embedded=False)
        click.echo(f"Passing over {found}: its Python backend is for Python {python}, and this is {_PYTHON}.", err=True)
    return _embedded()


def warn_if_exposed(server: TritonServer, hosts: list[str]) -> None:
    if server.embedded and not all(map(_is_loopback, hosts)):
        click.echo(
            "Warning: the embedded Triton 2.51 lacks later security fixes, and is open to other machines here;"
            " keep it on loopback, or install a current tritonserver.",
            err=True,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _stub_python(stub: Path) -> str | None:
    match = re.search(rb"libpython(3\.\d+)", stub.read_bytes()) if stub.exists() else None
    return match[1].decode() if match else None


def _embedded() -> TritonServer:
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise SetupError(
            "No tritonserver was found; put one on PATH, or install nvidia-pytriton,"
            " which needs Linux with glibc 2.35 and Python 3.11 or 3.12."
        )
    numpy = importlib.metadata.version("numpy")
    if not numpy.startswith("1."):
        raise SetupError(f"The embedded Triton corrupts tensors under NumPy {numpy}; run `pip install 'numpy<2'`.")
    library = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{_PYTHON}.so.1.0")
    if not library.exists() and not ctypes.util.find_library(f"python{_PYTHON}"):
        raise SetupError(
            f"Triton needs {library.name}; install libpython{_PYTHON}, or use a Python built with --enable-shared."
        )

    # The wheel keeps a stub for each Python apart from the backend, and Triton wants them in one folder.
    root = Path(package.origin).parent / "tritonserver"
    backends = _plain_cache_folder("backends", root)
    files = [root / "backends/python" / name for name in ("libtriton_python.so", "triton_python_backend_utils.py")]
    _link_into(backends / "python", [*files, root / "python_backend_stubs" / _PYTHON / _STUB])
    return TritonServer(root / "bin/tritonserver", backends, embedded=True)
