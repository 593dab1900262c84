"""The kernel interface over the Triton kernels, and over cuBLAS where the answer may depend on the batch.

Triton compiles a kernel at its first launch. No variant depends on the alignment of a batch's tensors, and a count
matters only through its power-of-two bucket. Packing compiles the matmuls, and warm-up's steps compile the others.
"""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from steadylm.kernels.cuda import (
    attention,
    causal_conv,
    elementwise,
    encoder_attention,
    mla,
    moe,
    norms,
    pooling,
    rng,
    sampling,
    scan,
)
from steadylm.kernels.cuda.attention_plan import Planner
from steadylm.kernels.cuda.language import INTERPRETED
from steadylm.kernels.cuda.matmul_backend import CudaMatmuls
from steadylm.kernels.cuda.mla_prefill import Decompressor
from steadylm.kernels.interface import (
    PLAIN_ATTENTION,
    AttentionMetadata,
    AttentionOptions,
    Heads,
    KVCache,
    MLADecompressor,
    MLAVectors,
)
from steadylm.kernels.platform import GpuInfo, KernelOptions, platform_class
from steadylm.kernels.quantize_on_load import INT4_ITEMSIZE
from steadylm.kernels.reference import TorchOps
from steadylm.kernels.weights import Weight, dequantize
from steadylm.system.errors import SetupError


class CudaKernels(CudaMatmuls, TorchOps):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, options: KernelOptions, gpu: GpuInfo | None = None
    ) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise SetupError("The GPU kernels run on a CPU only in Triton's interpreter. Set TRITON_INTERPRET=1.")
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are
        super().__init__(device, dtype, options, gpu or GpuInfo.of(device, options.tile_table))
        self.kv_dtype = dtype
        self.platform = platform_class(device)(
            device,
            batch_invariant=options.deterministic,
            supports_cuda_graphs=True,
            overlap_by_default=True,
            profiles_memory=True,
            avoids_host_sync=True,
            weight_itemsize=INT4_ITEMSIZE if options.quantization == "int4" else dtype.itemsize,
            embedding_itemsize=dtype.itemsize,
            exact_itemsize=dtype.itemsize,
            tile_table=self.gpu.tiles,
            fingerprint_parts=_fingerprint_parts(self.gpu),
        )
        self._planner = Planner(self.gpu, options)
        self.add_rms_norm = partial(norms.add_rms_norm, gpu=self.gpu)
        self.add_layer_norm = partial(norms.add_layer_norm, gpu=self.gpu)
        self.rms_norm = partial(norms.rms_norm, gpu=self.gpu, deterministic=options.deterministic)
        self.gated_rms_norm = partial(norms.gated_rms_norm, deterministic=options.deterministic)
        self.gated_delta_rule = partial(scan.gated_delta_rule, deterministic=options.deterministic)
        self.mamba2_scan = partial(scan.mamba2_scan, deterministic=options.deterministic)
        self.causal_conv = causal_conv.causal_conv
        self.activate = partial(elementwise.activate, gpu=self.gpu)
        self.rope_and_store = partial(elementwise.rope_and_store, gpu=self.gpu)
        self.rope_queries = partial(elementwise.rope_queries, gpu=self.gpu)
        self.soft_cap = partial(elementwise.soft_cap, gpu=self.gpu)
        self.split_and_rotate = partial(mla.split_and_rotate, gpu=self.gpu)
        self.store_latent = partial(mla.store_latent, gpu=self.gpu)
        self.moe_route = partial(moe.route, gpu=self.gpu)
        self.moe_combine = partial(moe.combine, gpu=self.gpu)
        self.adjust_logits = partial(sampling.adjust, gpu=self.gpu)
        self.sample = partial(sampling.sample, gpu=self.gpu)
        self.logprobs = partial(sampling.logprobs, gpu=self.gpu)
        self.attend_bidirectional = encoder_attention.attend_bidirectional
        self.attend_patches = encoder_attention.attend_patches
        self.pool_rows = pooling.pool_rows
        self.uniforms = rng.uniforms

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.unflatten(2, (block_size, heads.kv, heads.size))
        return KVCache(planes[0], planes[-1])

    def permute_inputs(self, x: Tensor, orders: Tensor, choices: Tensor | None = None) -> Tensor:
        return elementwise.prepare_inputs(x, "permute", orders, choices, self.gpu)

    def share_attention_plans(self) -> AbstractContextManager[None]:
        return self._planner.sharing()

    def attend(
        self,
        qkv: Tensor,
        metadata: AttentionMetadata,
        cache: KVCache,
        heads: Heads,
        scale: float,
        window: int = 0,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        return attention.attend(qkv, metadata, cache, heads, scale, window, options, self._planner)

    def attend_mla(self, queries: MLAVectors, metadata: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        return mla.attend_mla(queries, metadata, cache, scale, self._planner)

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        if self.options.deterministic or not self.options.enable_mla_decompression:
            return None
        weights = dequantize(kv_b_proj).to(self.device, self.dtype, copy=True).contiguous()
        return Decompressor(weights, heads, key_size, self._planner)


def _fingerprint_parts(gpu: GpuInfo) -> dict[str, str]:
    """No stored answers hold these kernels to the arithmetic's version, so their source counts.

    The driver does not count. It loads machine code that Triton's own `ptxas` has made.
    """
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return {
        "gpu": gpu.name,
        "gpu_kernels": hashlib.sha256(source).hexdigest()[:16],
        "gpu_tiles": gpu.tiles.digest(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
