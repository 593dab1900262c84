"""Compiles what real models launch, for a GPU that is not there, and describes the machine code.

    python -m tests.kernels.machine_code.compiling sm_90 [--deployment REGEX] [--kernel REGEX] [--list]

Each deployment of the matrix loads a layer or two on the meta device, warms up as a server does, and serves requests
of awkward sizes. Triton's own launcher chooses every variant, so a new kernel is covered without being listed here.
Variants are compiled afterwards, each only once. Put another Triton first on PYTHONPATH to check that compiler.
"""

import argparse
import functools
import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import triton

from perf.gpu import sass
from perf.gpu.models import load_random
from perf.gpu.stub import launcher
from steadylm.protocol.pooling import PoolingParams
from steadylm.protocol.request import SamplingParams, SequenceRequest
from steadylm.runner.model_runner import ModelRunner
from tests.kernels.machine_code.deployments import MATRICES

_PROMPT_BATCHES = [(1, 1), (3, 2), (48, 48), (255, 255), (700, 33), (9000, 256), (20_001, 1)]
"""Prompt tokens in all, and the number of requests that share them."""
_SAMPLINGS = [
    {},
    {"temperature": 0.7, "top_p": 0.9, "return_log_probs": True},
    {"temperature": 1, "top_k": 40, "presence_penalty": 0.5, "return_token_scores": True, "num_top_tokens": 5},
    {"min_tokens": 2, "return_prompt_scores": True, "num_top_tokens": 15},
]
_MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b")
_WIDE_LOAD = re.compile(r"cp\.async\.cg|ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)")


class Recorder:
    """Notes the variant behind every launch, and puts off compiling it."""

    def __init__(self, capability):
        compile_now, run = triton.JITFunction._do_compile, triton.JITFunction.run
        triton.JITFunction._do_compile = lambda *arguments: functools.partial(compile_now, *arguments)
        self.stub = launcher.install(capability, compiles=True)
        self.variants = {}
        """The stub's record of each variant, by the handle that Triton keeps for it. Its `kernel()` compiles it."""
        self.functions = {}
        """Each kernel's `JITFunction`, by name."""
        self.requested = set()
        """The handles that Triton would have had to compile."""
        self.launched = set()
        """The handles in `requested` that ran on a grid that was not empty."""

        def recording_run(function, *arguments, grid, **options):
            handle = run(function, *arguments, grid=grid, **options)
            if handle not in self.variants:
                self.variants[handle] = self.stub.variants[-1]
                self.functions[function.__name__] = function
            self.requested.add(handle)
            if math.prod(grid):
                self.launched.add(handle)
            return handle

        triton.JITFunction.run = recording_run

    def deploy(self, deployment):
        """Returns the handles of the variants that ran, and of those that start-up had not compiled."""
        self.requested, self.launched = set(), set()
        loaded = load_random(
            deployment.config(),
            launcher.META,
            layers=deployment.layers,
            weight_format=deployment.weight_format,
            deterministic=deployment.deterministic,
            **deployment.settings,
        )
        # Prompt logprobs would take most of the time on the meta device. Skipping them can only add late compiles.
        with mock.patch.object(ModelRunner, "_compute_prompt_logprobs", return_value=()):
            engine = loaded.start()
        warmed = set(self.requested)
        _serve(engine)
        return self.launched, self.requested - warmed


def _serve(engine):
    """Each batch arrives while the one before is decoding, so there are prefill, mixed and decode steps."""
    ids, samplings = itertools.count(), itertools.cycle(_SAMPLINGS)
    pooling = None if engine.scheduler.capacity.has_kv_cache else PoolingParams()
    for tokens, requests in _PROMPT_BATCHES:
        sampling = SamplingParams(seed=0, max_tokens=4, **next(samplings))
        for index in range(requests):
            length = min((tokens + index) // requests, engine.scheduler.capacity.max_seq_len - 5)
            request_id = next(ids)
            prompt = (8 + request_id, *[7] * (length - 1))  # the stub samples 7, so prompt lookup finds drafts
            engine.scheduler.add(SequenceRequest(request_id, request_id, 0, prompt, sampling, pooling=pooling))
        engine.step()
        engine.step()
    while engine.has_work:
        engine.step()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    instructions = sorted(set(_MATRIX_INSTRUCTION.findall(kernel.asm["ptx"])))
    findings = sass.Findings([], [])
    if stack + local or "wgmma.mma_async" in instructions:  # disassembling is slow, and other kernels have no finding
        findings = sass.scan(sass.disassemble(kernel.asm["cubin"]))
    return {
        "cubin": kernel.metadata_group[f"{kernel.name}.cubin"],
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack + local,
        "matrix_instructions": instructions,
        "has_wide_loads": bool(_WIDE_LOAD.search(kernel.asm["ptx"])),
        "is_serialized": findings.is_serialized,
        "hazards": [str(hazard) for hazard in findings.hazards],
        "inner_loop_spills": [str(instruction) for instruction in findings.inner_loop_spills],
    }


def _called_by(function):
    """The Triton functions of ours that this one names."""
    named = (function.__globals__.get(name) for name in set(re.findall(r"\w+", function.src)))
    return {each for each in named if isinstance(each, triton.JITFunction) and each is not function}


def _has_dot(function):
    return "tl.dot" in function.src or any(map(_has_dot, _called_by(function)))


def _all_kernels():
    """The names of the backend's Triton functions that no other calls, and that are therefore meant to be launched."""
    modules = [module for name, module in sys.modules.items() if name.startswith("steadylm.kernels.cuda.")]
    functions = {each for module in modules for each in vars(module).values() if isinstance(each, triton.JITFunction)}
    return sorted(each.__name__ for each in functions.difference(*map(_called_by, functions)))


def _label(variant):
    """Returns a label that tells a variant from the others of its kernel."""
    pointers = ",".join(kind for kind in variant.signature.values() if isinstance(kind, str) and kind.startswith("*"))
    constants = (f"{name}={value}" for name, value in variant.constants.items() if name.isupper())
    options = f"num_warps={variant.options.num_warps}", f"num_stages={variant.options.num_stages}"
    return " ".join((variant.name, pointers, *constants, *options))


def report(matrix, deployment_pattern="", kernel_pattern="", compiles=True):
    recorder, users, late = Recorder(matrix.capability), defaultdict(list), []
    for deployment in matrix.deployments:
        if re.search(deployment_pattern, deployment.name):
            launched, unwarmed = recorder.deploy(deployment)
            late += [f"{deployment.name}: {_label(recorder.variants[handle])}" for handle in unwarmed]
            for handle in launched:
                if re.search(deployment.kernels, recorder.variants[handle].name):
                    users[handle].append(deployment)

    variants = []
    for handle, variant in recorder.variants.items():
        has_dot = _has_dot(recorder.functions[variant.name])
        if handle not in users or not re.search(kernel_pattern, variant.name):
            continue
        if matrix.only_matrix_kernels and not has_dot:
            continue
        entry = {
            "name": variant.name,
            "label": _label(variant),
            "deployments": [deployment.name for deployment in users[handle]],
            "deterministic": any(deployment.deterministic for deployment in users[handle]),
            "float32": any(deployment.dtype == "float32" for deployment in users[handle]),
            "has_dot": has_dot,
            "head_size": variant.constants.get("SIZE"),
            "fuses": variant.options.enable_fp_fusion,
        }
        entry |= describe(variant.kernel()) if compiles else {}
        print(_summary(entry), flush=True)
        variants.append(entry)
    for line in late:
        print("Compiled after start-up:", line)
    return {"triton": triton.__version__, "kernels": _all_kernels(), "variants": variants, "late": late}


def _summary(entry):
    if "registers" not in entry:
        return entry["label"]
    return (
        f"{len(entry['hazards'])} hazards, {len(entry['inner_loop_spills'])} spills in inner loops,"
        f" {entry['spilled_bytes']} bytes spilled, {entry['registers']} registers"
        f"{', wgmmas serialized' if entry['is_serialized'] else ''}: {entry['label']}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("matrix", choices=MATRICES)
    parser.add_argument("--deployment", default="", metavar="REGEX", help="only these, such as 'deepseek.*default'")
    parser.add_argument("--kernel", default="", metavar="REGEX", help="compile only these, such as attend")
    parser.add_argument("--list", action="store_true", help="name the variants without compiling them")
    parser.add_argument("--json", type=Path, help="write the whole report here")
    arguments = parser.parse_args()
    result = report(MATRICES[arguments.matrix], arguments.deployment, arguments.kernel, compiles=not arguments.list)
    if arguments.json:
        arguments.json.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
