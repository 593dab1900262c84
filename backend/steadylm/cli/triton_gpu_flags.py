"""The flags that keep tritonserver itself from taking GPU memory and pinned memory.

By default, Triton makes a CUDA context and a 64 MB pool on every visible GPU, and pins 256 MB, for tensors on their way
between models. steadylm's models exchange only CPU tensors. Other models may need the pools, so these flags are only
for a server that has none.

The GPUs stay visible, because the engine inherits Triton's environment and the `nv_gpu_*` metrics cover only the GPUs
that Triton sees. So one context remains, on the first GPU: Triton creates a CUDA stream for every ensemble, and no flag
prevents that.
"""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from steadylm.cli.tritonserver import TritonServer
from steadylm.core.errors import SetupError
from steadylm.serving.upgrade import our_models

_MAX_GPUS = 16
"""Each GPU's pool needs a flag of its own. Triton ignores the flag of a GPU that is absent."""
_PEER_ACCESS = "--enable-peer-access"
_HELP_TIMEOUT_S = 30


def cpu_tensor_flags(server: TritonServer) -> list[str]:
    """Put them before the user's flags, since Triton takes the last value of each."""
    flags = ["--pinned-memory-pool-byte-size=0", *(f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(_MAX_GPUS))]
    if server.embedded or _PEER_ACCESS in _usage(server):  # Triton has had this flag since 2.47
        flags.append(f"{_PEER_ACCESS}=false")  # enabling it makes a context on every GPU
    return flags


def has_only_our_models(repositories: Sequence[Path | str]) -> bool:
    """False if in doubt, as for a cloud repository or an unreadable one, which is Triton's to report."""
    try:
        for repository in map(Path, repositories):
            models = {entry.name for entry in repository.iterdir() if entry.is_dir() and not entry.name.startswith(".")}
            if models != set(our_models(repository)):
                return False
    except (OSError, SetupError):
        return False
    return bool(repositories)


def _usage(server: TritonServer) -> str:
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
