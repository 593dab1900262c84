"""The kernel interface over the Triton kernels, and over cuBLAS where the answer may depend on the batch.

Triton compiles a kernel at its first launch. No variant depends on the alignment of a batch's tensors, and a count
matters only through its power-of-two bucket. Packing compiles the matmuls, and warm-up's steps compile the others.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from steadylm.core.errors import SetupError
from steadylm.kernels.cuda import attention, attention_latent, norms, router, rows, sampling
from steadylm.kernels.cuda.attention_decompressed import Decompressor
from steadylm.kernels.cuda.attention_plan import Planner
from steadylm.kernels.cuda.card import Card
from steadylm.kernels.cuda.language import INTERPRETED
from steadylm.kernels.cuda.matmul_backend import CudaMatmuls
from steadylm.kernels.cuda.options import KernelOptions
from steadylm.kernels.interface import Batch, Heads, KVCache, MLADecompressor, Parts
from steadylm.kernels.reference import TorchPlumbing
from steadylm.kernels.weights import Weight, widened


class CudaKernels(CudaMatmuls, TorchPlumbing):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, options: KernelOptions, card: Card | None = None
    ) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise SetupError("The GPU kernels run on a CPU only in Triton's interpreter. Set TRITON_INTERPRET=1.")
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are
        super().__init__(device, dtype, options, card or Card.of(device, options.tile_table))
        self.kv_dtype, self.never_waits = dtype, True
        self._planner = Planner(self.card, options)
        self.add_rms_norm = partial(norms.add_rms_norm, card=self.card)
        self.add_layer_norm = partial(norms.add_layer_norm, card=self.card)
        self.rms_norm = partial(norms.rms_norm, card=self.card)
        self.activate = partial(rows.activate, card=self.card)
        self.rope_and_store = partial(rows.rope_and_store, card=self.card)
        self.split_and_rotate = partial(attention_latent.split_and_rotate, card=self.card)
        self.store_latent = partial(attention_latent.store_latent, card=self.card)
        self.route = partial(router.route, card=self.card)
        self.mix = partial(router.mix, card=self.card)
        self.adjust = partial(sampling.adjust, card=self.card)
        self.sample = partial(sampling.sample, card=self.card)
        self.log_probs = partial(sampling.log_probs, card=self.card)
        self.uniforms = sampling.uniforms

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(tuple(shape), dtype=dtype, device=self.device)

    def kv_cache(self, storage: Tensor, block_size: int, heads: Heads) -> KVCache:
        planes = storage.unflatten(2, (block_size, heads.kv, heads.size))
        return KVCache(planes[0], planes[-1])

    def sharing_attention_plans(self) -> AbstractContextManager[None]:
        return self._planner.sharing()

    def attend(self, qkv: Tensor, batch: Batch, cache: KVCache, heads: Heads, scale: float, window: int = 0) -> Tensor:
        return attention.attend(qkv, batch, cache, heads, scale, window, self._planner)

    def attend_latent(self, queries: Parts, batch: Batch, cache: KVCache, scale: float) -> Tensor:
        return attention_latent.attend_latent(queries, batch, cache, scale, self._planner)

    def pack_mla_decompressor(self, kv_b_proj: Weight, heads: int, key_size: int) -> MLADecompressor | None:
        if self.options.deterministic or not self.options.enable_mla_decompression:
            return None
        weights = widened(kv_b_proj).to(self.device, self.dtype, copy=True).contiguous()
        return Decompressor(weights, heads, key_size, self._planner)
