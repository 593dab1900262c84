"""Finds a tritonserver, and prepares the environment, flags and repository folder that it runs with."""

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
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from steadylm.serving.repository import find_steadylm_models, plan_upgrade, write_repository
from steadylm.system.errors import SetupError
from steadylm.system.host import cache_folder, temporary_cache_folder
from steadylm.system.scratch import scratch_folder

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STACK_BYTES = 512 * 2**20  # of address space; only what is used becomes resident
_OPEN_FILES = 65536
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class TritonInstallation:
    binary: Path
    backends: Path | None
    """None leaves it to the server's own default."""
    embedded: bool

    def command(self, args: Iterable[str]) -> list[str]:
        """Triton takes the last of a repeated option, so `args` can override ours."""
        return [str(self.binary), *([f"--backend-directory={self.backends}"] if self.backends else []), *args]

    @property
    def environment(self) -> dict[str, str]:
        """The Python backend takes its packages from the first python3 on PATH, and needs its shared library."""
        prefixes = {"PATH": str(Path(sys.executable).parent), "LD_LIBRARY_PATH": str(_python_libraries())}
        return os.environ | {
            name: os.pathsep.join(filter(None, [prefix, os.environ.get(name)])) for name, prefix in prefixes.items()
        }


def _python_libraries() -> Path:
    """A folder of links to libpython, and to the C++ runtime beside it, which a conda Python's extensions need.

    Python's own LIBDIR must not go on LD_LIBRARY_PATH. It is often /usr/lib/x86_64-linux-gnu, where NVIDIA's container
    runtime mounts the host's libcuda, which would then outrank an image's forward-compatible one. Last place on the
    path would not do either, since the whole path outranks ld.so.conf.
    """
    libdir = Path(sysconfig.get_config_var("LIBDIR"))
    patterns = (f"libpython{_PYTHON}*.so*", "libstdc++.so.6", "libgcc_s.so.1")
    return _folder_of_links("libraries", libdir, {file.name: file for each in patterns for file in libdir.glob(each)})


def _folder_of_links(kind: str, source: Path, links: Mapping[str, Path]) -> Path:
    """A folder with links to files of `source`. Its path is safe in a shell command and in a list of paths."""
    parts = kind, hashlib.sha256(bytes(source)).hexdigest()[:16]
    folder = cache_folder(*parts)
    if is_shell_safe(folder) and os.pathsep not in str(folder):
        with contextlib.suppress(OSError):  # the disk is full, or something else is in a link's place
            return _link_into(folder, links)
    try:
        return _link_into(temporary_cache_folder(*parts), links)
    except OSError as error:
        raise SetupError(f"Neither {folder} nor the temporary folder can be written: {error.strerror}.") from None


def _link_into(folder: Path, links: Mapping[str, Path]) -> Path:
    """Replaces whatever is not the right link, atomically, since another server may be using the folder."""
    for name, target in links.items():
        link = folder / name
        if not (link.is_symlink() and link.readlink() == target):
            link.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                Path(staging, "link").symlink_to(target)
                Path(staging, "link").replace(link)
    return folder


def raise_limits() -> None:
    """Raises the soft limits on the stack and on open files, for the program that this process will exec.

    Triton's HTTP library copies a form-encoded body, which is what `curl -d` sends, onto its thread's stack twice. With
    the usual 8 MB stack, a body of 4 MB crashes the server. And Triton takes a descriptor for each connection, without
    a bound of its own, so the usual 1,024 are soon gone.
    """
    open_files = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _OPEN_FILES)
    for limit, wanted in ((resource.RLIMIT_STACK, _STACK_BYTES), (resource.RLIMIT_NOFILE, open_files)):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


def is_shell_safe(path: Path | str) -> bool:
    """Triton 2.51 puts its stubs' paths into a shell command unquoted. If the command fails, Triton waits forever."""
    return not re.search(r"""[\s"'`$&|;<>()\\*?]""", str(path))


def find_tritonserver() -> TritonInstallation:
    """Prefers an installed tritonserver that can run this Python, because it will be newer than the embedded one."""
    if found := shutil.which("tritonserver") or shutil.which("/opt/tritonserver/bin/tritonserver"):
        binary = Path(found).resolve()
        backends = binary.parent.parent / "backends"
        python = _stub_python(backends / "python" / _STUB)
        if python in (None, _PYTHON):
            return TritonInstallation(binary, backends if python else None, embedded=False)
        click.echo(f"Passing over {found}: its Python backend is for Python {python}, and this is {_PYTHON}.", err=True)
    return _embedded()


def warn_if_exposed(server: TritonInstallation, hosts: list[str]) -> None:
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


def _embedded() -> TritonInstallation:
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
    files = [root / "backends/python" / name for name in ("libtriton_python.so", "triton_python_backend_utils.py")]
    files.append(root / "python_backend_stubs" / _PYTHON / _STUB)
    backends = _folder_of_links("backends", root, {f"python/{file.name}": file for file in files})
    return TritonInstallation(root / "bin/tritonserver", backends, embedded=True)


_MAX_GPUS = 16
"""Each GPU's pool needs a flag of its own. Triton ignores the flag of a GPU that is absent."""
_PEER_ACCESS = "--enable-peer-access"
_HELP_TIMEOUT_S = 30


def cpu_tensor_flags(server: TritonInstallation) -> list[str]:
    """Returns the flags that keep tritonserver itself from taking GPU memory and pinned memory.

    By default, Triton creates a CUDA context and a 64 MB pool on every GPU, and pins 256 MB, for tensors that pass
    between models. steadylm's models exchange only CPU tensors. Other models may need the pools, so use these flags
    only when there are none. Put them before the user's flags, because Triton takes the last value of each.

    The GPUs stay visible, because the engine inherits Triton's environment and the `nv_gpu_*` metrics cover only
    visible GPUs. One context therefore remains on the first GPU: Triton creates a CUDA stream for every ensemble, and
    no flag prevents that.
    """
    flags = ["--pinned-memory-pool-byte-size=0", *(f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(_MAX_GPUS))]
    if server.embedded or _PEER_ACCESS in _usage(server):  # Triton has had this flag since 2.47
        flags.append(f"{_PEER_ACCESS}=false")  # enabling it makes a context on every GPU
    return flags


def has_only_our_models(repositories: Sequence[Path | str]) -> bool:
    """Returns False when in doubt, as for a cloud repository or an unreadable one. Triton reports those itself."""
    try:
        for repository in map(Path, repositories):
            models = {entry.name for entry in repository.iterdir() if entry.is_dir() and not entry.name.startswith(".")}
            if models != set(find_steadylm_models(repository)):
                return False
    except (OSError, SetupError):
        return False
    return bool(repositories)


def _usage(server: TritonInstallation) -> str:
    try:
        result = subprocess.run(
            server.command(["--help"]),
            env=server.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_HELP_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return (result.stdout + result.stderr).decode(errors="replace")


@contextlib.contextmanager
def temporary_repository(tasks: Mapping[str, str]) -> Iterator[Path]:
    """Yields a new repository with a model of each name and task. The launcher gives the models their settings."""
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        for name, task in tasks.items():
            write_repository(Path(scratch, "model_repository"), {}, name=name, task=task)
        yield Path(scratch, "model_repository")


@contextlib.contextmanager
def stage_repository(repository: Path) -> Iterator[Path]:
    """Yields the folder to give to Triton.

    That is the operator's repository if Triton can load it as it is. It is a temporary copy if the configs need an
    upgrade or the path is not shell-safe.
    """
    upgraded = plan_upgrade(repository)
    if not upgraded and is_shell_safe(repository.absolute()):
        yield repository
        return
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        staged = Path(scratch, "model_repository")
        _mirror(repository.absolute(), staged, upgraded)
        yield staged


def _mirror(repository: Path, staged: Path, upgraded: Mapping[str, str]) -> None:
    """Fills `staged` with links to everything in the repository except the upgraded configs."""
    ours = find_steadylm_models(repository)
    staged.mkdir()
    for entry in repository.iterdir():
        if entry.name in ours:
            _link_files(entry, staged / entry.name)
        else:
            (staged / entry.name).symlink_to(entry)
    for name, text in upgraded.items():
        config = staged / name / "config.pbtxt"
        config.unlink()
        config.write_bytes(text.encode(errors="surrogateescape"))


def _link_files(model: Path, target: Path) -> None:
    """Version folders are created, not linked, so that Python writes no bytecode into the operator's repository."""
    target.mkdir()
    for entry in model.iterdir():
        if entry.is_dir() and entry.name.isdigit():
            _link_files(entry, target / entry.name)
        elif entry.name != "__pycache__":
            (target / entry.name).symlink_to(entry)
