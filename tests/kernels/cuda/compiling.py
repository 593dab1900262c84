"""Compiles what `CudaKernels` launches for Llama-3.1-8B, for a card that is not there, and prints a report as JSON.

Run as `python -m tests.kernels.cuda.compiling CAPABILITY`, without TRITON_INTERPRET. Tensors are on the meta device,
where reading a value fails, and Triton's own launcher chooses each variant, so both are as they would be in service.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from steadylm.kernels.cuda import linear, packing
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.cuda.options import KernelOptions
from steadylm.kernels.interface import FP8, Adjustments, Batch, Draws, Heads, Routing
from steadylm.kernels.weights import Quantised

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
_PROCESSORS = {80: 108, 90: 132, 100: 148}
_HEADS, _HIDDEN, _INNER, _VOCABULARY = Heads(32, 8, 128), 4096, 14336, 128256
_LATENT = {80: (False, 128, torch.bfloat16), 90: (True, 16, FP8), 100: (True, 128, FP8)}
"""Determinism, DeepSeek-V3's heads (all, or a rank's of eight) and the cache. They compile slowly: one a card."""
_PRODUCTS = {80: ("fp8 in blocks", "nvfp4"), 90: ("nvfp4", "fp8"), 100: ("bfloat16", "fp8 in blocks")}
"""The weights of DeepSeek-V3's experts, and of a dense product at one tile: likewise."""
_META = torch.device("meta")


def pretend(capability):
    """Make launches compile and go no further. Returns the variants so far, each with its kernel's name."""
    properties = {"multiprocessor_count": _PROCESSORS[capability], "max_shared_mem": SHARED_BYTES[capability]}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    variants, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        assert all(size < 2**16 for size in grid[1:])
        variants[run(function, *arguments, grid=grid, warmup=True, **options)] = function.__name__

    triton.JITFunction.run = compile_only
    return variants


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=_META)


def _staged(count, offset, dtype=torch.int64):
    """As a slice of a staging buffer would be."""
    return _empty(offset + count, dtype=dtype)[offset:]


def attention(kernels, tokens, sequences, offset, cache_dtype, window):
    cache = kernels.kv_cache(_empty(2, 80_000, 32 * 8 * 128, dtype=cache_dtype), 32, _HEADS)
    indices = (_staged(count, offset) for count in (tokens, tokens, sequences + 1, sequences))
    batch = Batch(*indices, _empty(1024, 4096 - offset, dtype=torch.int64), 131_072 if offset else tokens)
    qkv = _empty(tokens, 48 * 128, dtype=kernels.dtype)
    kernels.rope_and_store(qkv, _empty(131_072, 128, dtype=torch.float32), batch, cache, _HEADS)
    kernels.attend(qkv, batch, cache, _HEADS, 128**-0.5, window)


def latent_attention(kernels, tokens, sequences, offset, heads, cache_dtype):
    cache = kernels.kv_cache(_empty(1, 80_000, 32 * 576, dtype=cache_dtype), 32, Heads(heads, 1, 576))
    indices = (_staged(count, offset) for count in (tokens, tokens, sequences + 1, sequences))
    batch = Batch(*indices, _empty(1024, 4096 - offset, dtype=torch.int64), 131_072 if offset else tokens)
    rotation = _empty(131_072, 64, dtype=torch.float32), batch.positions, True
    kernels.store_latent(kernels.split_and_rotate(_empty(tokens, 576), *rotation), batch, cache)
    queries = kernels.split_and_rotate(_empty(tokens * heads, 192), *rotation)
    kernels.attend_latent(queries._replace(plain=_empty(tokens * heads, 512)), batch, cache, 192**-0.5)


def layers(kernels, tokens):
    x = _empty(tokens, _HIDDEN, dtype=kernels.dtype)
    qkv, out, gate_up, head = (kernels.pack(_empty(size, _HIDDEN)) for size in (6144, _HIDDEN, 2 * _INNER, _VOCABULARY))
    kernels.add_rms_norm(x, x.float(), _empty(_HIDDEN, dtype=torch.float32), 1e-5)
    kernels.linear(x, qkv)
    kernels.linear(x, out)
    kernels.linear(kernels.activate(kernels.linear(x, gate_up), "silu", True), kernels.pack(_empty(_HIDDEN, _INNER)))
    kernels.logits(x, head)


def weights(kind, out_features=4096, in_features=7168):
    if kind == "bfloat16":
        return _empty(out_features, in_features)
    group, nvfp4 = {"fp8": in_features, "fp8 in blocks": 128, "nvfp4": 16}[kind], kind == "nvfp4"
    codes = _empty(out_features, in_features // (1 + nvfp4), dtype=torch.uint8)
    scales = _empty(out_features, in_features // group, dtype=torch.uint8 if nvfp4 else torch.float32)
    return Quantised(kind.split()[0], codes, scales, group, _empty(out_features, dtype=torch.float32))


def other_products(kernels, tokens, offset, of_experts, of_dense):
    x, group = _empty(tokens, 7168), kernels.pack_group([weights(of_experts)] * 32, 32)
    grouping = kernels.group(_staged(tokens * 8, offset).view(tokens, 8), 32)
    kernels.grouped_linear(x, group, grouping)
    kernels.grouped_linear(_empty(tokens * 8, 7168), group, grouping)
    dense = packing.member(packing.blank(weights(of_dense), 1, x.dtype, _META), 0)  # `pack` would compile every tile
    plan = kernels.plan(dense)
    linear.multiply(x, dense, x.dtype, plan, plan.defaults[-1], kernels.card)


def other_families(kernels, tokens):
    """What Gemma 3, GPT-2 and DeepSeek-V3's router add."""
    x, gains = _empty(tokens, _HIDDEN, dtype=kernels.dtype), _empty(_HIDDEN, dtype=torch.float32)
    kernels.add_layer_norm(x, x.float(), gains, gains, 1e-5)
    kernels.rms_norm(x, gains.view(-1, 128), 1e-6)
    kernels.activate(x, "gelu", True)
    routing = Routing(8, scale=2.5, sigmoid=True, groups=8, open_groups=4)
    _, shares = kernels.route(_empty(tokens, 256, dtype=torch.float32), gains[:256], routing)
    kernels.mix(_empty(8 * tokens, _HIDDEN, dtype=kernels.dtype), shares)


def sampling(kernels, rows, offset, scored):
    logits, ids = _empty(rows, _VOCABULARY, dtype=torch.float32), _staged(rows, offset)
    floats = _staged(rows, offset, torch.float32)
    adjustments = Adjustments(
        _empty(1024, _VOCABULARY, dtype=torch.float32),
        _empty(1024, _VOCABULARY, dtype=torch.int32),
        _empty(1024, 3, dtype=torch.float32),
        _empty(1024, _VOCABULARY // 8, dtype=torch.uint8),
    )
    kernels.adjust(logits, ids, ids, adjustments)
    kernels.sample(logits, Draws(floats, ids, floats, floats, kernels.uniforms(ids, ids, ids)))
    kernels.log_probs(logits, _staged(rows * scored, offset).view(rows, scored))


def describe(name, kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", ptx))),
        "fuses": kernel.metadata.enable_fp_fusion,
        "wide_loads": bool(re.search(r"cp\.async\.cg|ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32|v4\.b64)", ptx)),
    }


def main(capability):
    variants = pretend(capability)
    backends = [CudaKernels(_META, torch.bfloat16, KernelOptions(deterministic)) for deterministic in (True, False)]

    def step(tokens, sequences, offset):
        for kernels in backends:
            attention(kernels, tokens, sequences, offset, torch.bfloat16, 0)
            attention(kernels, tokens, sequences, offset, FP8, 4096)
            layers(kernels, tokens)
            sampling(kernels, sequences, offset, 1 + offset * 5)
        deterministic, *latent = _LATENT[capability]
        latent_attention(backends[not deterministic], tokens, sequences, offset, *latent)
        other_families(backends[0], tokens)
        other_products(backends[1], tokens, offset, *_PRODUCTS[capability])

    step(2, 1, 0)
    warmed = len(variants)
    for tokens, sequences, offset in [(1, 1, 1), (3, 2, 3), (48, 48, 2), (255, 255, 1), (700, 33, 4), (8192, 256, 3)]:
        step(tokens, sequences, offset)
    report = [describe(name, kernel) for kernel, name in variants.items()]
    print(json.dumps({"warmed": report[:warmed], "late": report[warmed:]}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
