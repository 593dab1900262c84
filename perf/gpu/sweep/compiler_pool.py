"""Compiles the sweep's kernel variants on all cores, and scans their machine code.

The sweep first makes its calls on meta tensors, which lists the variants without compiling or launching any. Worker
processes compile them into Triton's cache on disk, where the real launches then find them. Workers use no GPU.
"""

import contextlib
import itertools
import json
import multiprocessing
import pkgutil
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton

from perf.gpu import sass

_COMPILE_LIMIT_S = 90
"""A variant that takes longer would also hold up every cold start of the server."""
_listing_caches: dict[Any, Any] = {}
"""For each kernel, a cache of variants that stays empty. So a variant is listed even if this process has it already."""


@dataclass(frozen=True)
class Variant:
    """What Triton's compiler needs for one specialisation of a kernel."""

    function: str
    """As `module:name`."""
    key: str
    """Triton's own, which tells one kernel's variants apart."""
    signature: dict[str, Any] = field(compare=False)
    constants: dict[Any, Any] = field(compare=False)
    attributes: dict[Any, Any] = field(compare=False)
    options: dict[str, Any] = field(compare=False)
    target: Any = field(compare=False)


@contextlib.contextmanager
def listing_variants() -> Iterator[list[Variant]]:
    """Within this, a Triton launch only adds its variant to the list."""
    variants: list[Variant] = []
    run = triton.JITFunction.run

    def run_nothing(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        if function not in _listing_caches:
            _listing_caches[function] = defaultdict(function.create_binder)
        own_caches, function.device_caches = function.device_caches, _listing_caches[function]
        try:
            run(function, *arguments, warmup=True, **options)
        finally:
            function.device_caches = own_caches

    def note(*, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        options = json.loads(compile["specialization_data"])["options"]
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
        source = compile["signature"], compile["constants"], compile["configs"][0]
        target = triton.runtime.driver.active.get_current_target()
        variants.append(Variant(f"{fn.module}:{fn.name}", key, *source, options, target))
        return True  # Triton then skips the compilation

    with mock.patch.object(triton.JITFunction, "run", run_nothing), triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        yield variants


class CompilerPool:
    """Compiles variants in the order of their submission, urgent ones first. It survives a compiler that crashes."""

    def __init__(self, processes: int, shared_bytes: int) -> None:
        self._shared_bytes = shared_bytes
        self._flaws: dict[Variant, Future[str]] = {}
        self._queue: queue.PriorityQueue[tuple[int, int, Variant | None]] = queue.PriorityQueue()
        self._order, self._lock, self._closed = itertools.count(), threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(processes)]
        for thread in self._threads:
            thread.start()

    def submit(self, variants: Iterable[Variant], urgent: bool = False) -> None:
        for variant in dict.fromkeys(variants):
            if variant not in self._flaws or (urgent and not self._flaws[variant].done()):
                self._flaws.setdefault(variant, Future())
                self._queue.put((0 if urgent else 1, next(self._order), variant))

    def flaw(self, variants: Iterable[Variant], deadline_s: float) -> str:
        """Why one of the variants must not be used, if there is a reason. Raises TimeoutError at the deadline."""
        wanted = list(variants)
        self.submit(wanted, urgent=True)
        flaws = [self._flaws[each].result(min(deadline_s - time.monotonic(), threading.TIMEOUT_MAX)) for each in wanted]
        return next(filter(None, flaws), "")

    def progress(self) -> str:
        return f"{sum(each.done() for each in self._flaws.values())} of {len(self._flaws)} variants were compiled"

    def close(self) -> None:
        self._closed.set()
        for _ in self._threads:
            self._queue.put((-1, next(self._order), None))
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        """Each thread feeds one process."""
        compiler = _Compiler(self._shared_bytes, self._closed)
        while variant := self._queue.get()[2]:
            with self._lock:  # an urgent variant may be in the queue twice
                future = self._flaws[variant]
                if future.running() or future.done():
                    continue
                future.set_running_or_notify_cancel()
            try:
                future.set_result(compiler.flaw(variant))
            except Exception as error:
                future.set_exception(error)
        compiler.stop()


class _Compiler:
    """A process that is started when it is first needed, and again after it has died."""

    def __init__(self, shared_bytes: int, closed: threading.Event) -> None:
        self._shared_bytes, self._closed = shared_bytes, closed
        self._process: multiprocessing.process.BaseProcess | None = None

    def flaw(self, variant: Variant) -> str:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            process = context.Process(target=_compile_requests, args=(theirs, self._shared_bytes), daemon=True)
            process.start()
            theirs.close()
            self._process = process
        flaw, limit_s = f"takes over {_COMPILE_LIMIT_S} s to compile", time.monotonic() + _COMPILE_LIMIT_S
        try:
            self._pipe.send(variant)
            while time.monotonic() < limit_s and not self._closed.is_set():
                if self._pipe.poll(0.2):
                    return str(self._pipe.recv())
        except (EOFError, ConnectionError):
            flaw = "crashes the compiler"
        self.stop()
        return flaw

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None


def _compile_requests(pipe: Connection, shared_bytes: int) -> None:
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(flaw_of(pipe.recv(), shared_bytes))


def flaw_of(variant: Variant, shared_bytes: int) -> str:
    """Compiles the variant. It replaces Triton's driver, so it is for a process that launches nothing."""
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: variant.target))
    function = pkgutil.resolve_name(variant.function)
    source = triton.compiler.ASTSource(function, variant.signature, variant.constants, variant.attributes)
    try:
        kernel = triton.compile(source, target=variant.target, options=variant.options)
    except Exception as error:
        return f"does not compile ({type(error).__name__})"
    if kernel.metadata.shared > shared_bytes:
        return "needs too much shared memory"
    findings = sass.scan(sass.disassemble(kernel.asm["cubin"]))
    if findings.hazards:
        return "has a wgmma hazard"
    return "spills in an inner loop" if findings.inner_loop_spills else ""
