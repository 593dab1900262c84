"""llama.cpp's `llama-server`, from a checkout that the user has built, on a model converted by that checkout."""

import contextlib
import http.client
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from perf.benchmark.contenders.environment import Environment
from perf.benchmark.contenders.interface import Contender, Running
from perf.load.closed_loop import Load, RunFailed, Trace
from perf.load.completions_client import run_load
from perf.load.workloads import Workload
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores
from tests.support.server import free_ports

# The converter runs on this project's torch and transformers, and needs only one package more.
_ENVIRONMENT = Environment("llama.cpp", ("install --target=packages sentencepiece==0.2.1",))
_START_TIMEOUT_S = 280
_CONTEXT_STEP = 256
"""llama.cpp rounds a slot's context up to a multiple of this."""
_FLAGS = ("--cache-ram", "0", "--offline", "--no-webui")
"""By default it also copies each finished prompt's KV cache aside, which only costs time on distinct prompts."""


@dataclass(frozen=True)
class LlamaCpp:
    checkout: Path | None

    def file(self, name: str) -> Path:
        if not self.checkout:
            raise SetupError("llama.cpp is needed; give --llama-cpp the folder of a checkout that is built in build/.")
        if not (path := self.checkout / name).exists():
            raise SetupError(f"There is no {path}; --llama-cpp must name a llama.cpp checkout that is built in build/.")
        return path

    def gguf(self, checkpoint: Checkpoint, weight_type: str) -> Path:
        """Converts the checkpoint once. Any type but F16 is `llama-quantize`'s, with no importance matrix."""
        if weight_type == "F16":
            tool, sources = self.file("convert_hf_to_gguf.py"), checkpoint.weight_files()
            python = ["env", f"PYTHONPATH={_ENVIRONMENT.folder / 'packages'}", sys.executable]
            command = [*python, str(tool), str(checkpoint.folder), "--outtype=f16", "--outfile=model.gguf"]
        else:
            tool, sources = self.file("build/bin/llama-quantize"), [self.gguf(checkpoint, "F16")]
            command = [str(tool), str(sources[0]), "model.gguf", weight_type]
        _ENVIRONMENT.install()
        return _ENVIRONMENT.convert([*sources, tool], weight_type, lambda target: command) / "model.gguf"


llama_cpp_option = click.option(
    "--llama-cpp",
    "llama",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    callback=lambda context, parameter, checkout: LlamaCpp(checkout),
    help="A llama.cpp checkout, built for this CPU in its build/ folder.",
)


def llama_server(name: str, llama: LlamaCpp, weight_type: str) -> Contender:
    def prepare(checkpoint: Checkpoint) -> tuple[Path, Path]:
        return llama.file("build/bin/llama-server"), llama.gguf(checkpoint, weight_type)

    @contextlib.contextmanager
    def start(checkpoint: Checkpoint) -> Iterator[Running]:
        program, model = prepare(checkpoint)
        flags = [*_FLAGS, "--threads", str(allowed_cores())]
        with contextlib.closing(_ResizableServer([str(program), "--model", str(model), *flags])) as server:
            server.fit(Workload("", requests=1, concurrency=1, prompt_tokens=1, output_tokens=1))
            description = (
                f"llama.cpp {_version(program)}, {weight_type} weights; `llama-server {' '.join(flags)}`"
                " with a slot for each concurrent request, streaming text"
            )
            yield Running(description, server.run, server.fit)

    return Contender(name, start, prepare)


def slot_flags(workload: Workload) -> list[str]:
    """Exactly as many slots as the workload fills, because llama.cpp splits a batch whose slots are not adjacent."""
    slots = workload.concurrency + len(workload.late_prompts)
    context = (workload.longest_request // _CONTEXT_STEP + 1) * _CONTEXT_STEP
    caching = "--cache-prompt" if workload.shared_tokens else "--no-cache-prompt"
    return ["--parallel", str(slots), "--ctx-size", str(slots * context), caching]


class _ResizableServer:
    """A `llama-server` fixes its slots as it starts, so it is started again for a workload that needs others."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command, self._slot_flags, self._address = command, list[str](), ""
        self._process = contextlib.ExitStack()

    def fit(self, workload: Workload) -> None:
        if (flags := slot_flags(workload)) != self._slot_flags:
            self.close()
            self._address = self._process.enter_context(_serving([*self._command, *flags]))
            self._slot_flags = flags

    def run(self, load: Load) -> list[Trace]:
        return run_load(self._address, load)

    def close(self) -> None:
        self._process.close()


@contextlib.contextmanager
def _serving(command: Sequence[str]) -> Iterator[str]:
    """Yields the server's address once it is ready."""
    (port,) = free_ports(1)
    address, deadline_s = f"127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
    with (
        tempfile.NamedTemporaryFile(prefix="steadylm-", suffix=".log") as log,
        subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _is_healthy(address):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise RunFailed(f"it did not start:\n{Path(log.name).read_text(errors='replace')[-4000:]}")
                time.sleep(0.1)
            yield address
        finally:
            process.kill()


def _is_healthy(address: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def _version(program: Path) -> str:
    output = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    return output.partition("version: ")[2].partition("\n")[0]
