"""The matmul half of the kernel interface: packs weights, and chooses between our kernels and torch's.

| Weights | Deterministic | Otherwise |
|---|---|---|
| One plain matrix | `linear` | cuBLAS |
| A group of plain matrices, NVFP4, MXFP4, int4 or int8 | `linear` | `linear` |
| FP8 | `linear`, which dequantizes | FP8 tensor cores if the card and the matrix allow: see `matmul_fp8` |

Packing a matrix compiles every variant of the matmul kernel that it can need, by launching each on no tokens.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from steadylm.kernels.cuda import elementwise, matmul, matmul_fp8, packing
from steadylm.kernels.cuda.matmul import Activations
from steadylm.kernels.cuda.matmul_fp8 import Fp8Activations
from steadylm.kernels.cuda.matmul_plan import MatmulPlan, plan_matmul
from steadylm.kernels.interface import Grouping, PackedMatrix, fill_group
from steadylm.kernels.platform import GpuInfo, KernelOptions
from steadylm.kernels.quantize_on_load import to_int4
from steadylm.kernels.weights import Weight


class CudaMatmuls:
    def __init__(self, device: torch.device, dtype: torch.dtype, options: KernelOptions, gpu: GpuInfo) -> None:
        if dtype == torch.float32:
            torch.set_float32_matmul_precision("highest")
        # By default, torch lets cuBLAS add up the partial sums of its own split-K in the result's 16-bit type.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        self.device, self.dtype, self.options, self.gpu = device, dtype, options, gpu

    def pack(self, weight: Weight, exact: bool = False) -> PackedMatrix:
        matrix = packing.member(self._load([weight], 1, exact), 0)
        if not self._uses_cublas(matrix):
            x = self._no_tokens(matrix)
            self._compile(*self._operand(x, matrix), matrix, self.dtype)
            if self.dtype != torch.float32:
                self._compile(x, self.plan(matrix), matrix, torch.float32)  # for `logits`
        return matrix

    def quantize_shard(self, shard: Weight, whole: Iterable[Weight]) -> Weight:
        return to_int4(shard, self.device, whole) if self.options.quantization == "int4" else shard

    def pack_embedding(self, weight: Weight) -> PackedMatrix:
        """`--quantization int4` leaves these as they are, because `embed` reads only plain weights."""
        return self.pack(weight, exact=True)

    def pack_group(self, weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
        group = self._load(weights, count, exact)
        x, plan = self._operand(self._no_tokens(group), group)
        grouping = self.group_rows(group.data.new_empty(0, 1, dtype=torch.int64), count)
        for tile in plan.possible_tiles(self.gpu):
            matmul.grouped_matmul(x, group, grouping, self.dtype, plan, tile, self.gpu)
        return group

    def repack(self, group: PackedMatrix, index: int, weight: Weight) -> None:
        """This runs between steps, so it copies through pinned memory, which does not make the host wait for them."""
        _write(group, index, self._quantized(weight, group.exact), pin=self.device.type == "cuda")

    def embed(self, matrix: PackedMatrix, token_ids: Tensor) -> Tensor:
        assert not matrix.group_size
        return functional.embedding(token_ids, matrix.data)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        if self._uses_cublas(matrix):
            return functional.linear(x, matrix.data)
        tokens, (operand, plan) = x.shape[0], self._operand(self._scale_inputs(x, matrix), matrix)
        if isinstance(operand, Fp8Activations) and matmul_fp8.suits_scaled_mm(tokens, matrix, self.dtype, self.gpu):
            return matmul_fp8.scaled_mm(operand, matrix, self.dtype)
        return matmul.matmul(operand, matrix, self.dtype, plan, plan.tile(tokens, self.gpu), self.gpu)

    def logits(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """The LM head's matmul. Its activations are never rounded to FP8."""
        if not self._uses_cublas(matrix):
            x, plan = self._scale_inputs(x, matrix), self.plan(matrix)
            return matmul.matmul(x, matrix, torch.float32, plan, plan.tile(x.shape[0], self.gpu), self.gpu)
        if not len(x):
            return x.new_empty(0, matrix.out_features, dtype=torch.float32)
        if self.device.type != "cpu" and self.dtype != torch.float32:
            return torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        return functional.linear(x.float(), matrix.data.float())

    def group_rows(self, choices: Tensor, count: int) -> Grouping:
        return matmul.sort(choices, count)

    def grouped_linear(self, x: Tensor, group: PackedMatrix, grouping: Grouping) -> Tensor:
        operand, plan = self._operand(self._scale_inputs(x, group, grouping.choices), group)
        tile = plan.tile(grouping.choices.numel(), self.gpu)
        return matmul.grouped_matmul(operand, group, grouping, self.dtype, plan, tile, self.gpu)

    def plan(self, matrix: PackedMatrix, fp8: bool = False) -> MatmulPlan:
        return plan_matmul(matrix, self.dtype, self.gpu, self.options, fp8)

    def _uses_cublas(self, matrix: PackedMatrix) -> bool:
        return not self.options.deterministic and not matrix.group_size

    def _uses_fp8(self, matrix: PackedMatrix) -> bool:
        """Whoever asks for float32 activations wants them precise, so those are never rounded."""
        wanted = self.options.enable_fp8_matmul and not self.options.deterministic and self.dtype != torch.float32
        return wanted and self.gpu.converts_fp8 and matmul_fp8.qualifies(matrix)

    def _scale_inputs(self, x: Tensor, matrix: PackedMatrix, choices: Tensor | None = None) -> Tensor:
        """Applies the input scales of `--quantization int4`. Each matrix of a group has its own."""
        if matrix.input_scales is None:
            return x
        return elementwise.prepare_inputs(x, "scale", matrix.input_scales.view(-1, x.shape[1]), choices, self.gpu)

    def _operand(self, x: Tensor, matrix: PackedMatrix) -> tuple[Activations, MatmulPlan]:
        """The activations as this matrix's matmul takes them, and its plan."""
        if self._uses_fp8(matrix):
            return matmul_fp8.quantize(x, self.gpu), self.plan(matrix, fp8=True)
        return x, self.plan(matrix)

    def _load(self, weights: Iterable[Weight], count: int, exact: bool) -> PackedMatrix:
        """Copies from pageable memory, because torch never frees pinned memory, and no step is waiting yet."""
        allocate = partial(packing.allocate, count=count, dtype=self.dtype, device=self.device)
        weights = map(partial(self._quantized, exact=exact), weights)
        return fill_group(allocate, partial(_write, pin=False), weights, count)._replace(exact=exact)

    def _quantized(self, weight: Weight, exact: bool) -> Weight:
        return to_int4(weight, self.device) if self.options.quantization == "int4" and not exact else weight

    def _no_tokens(self, matrix: PackedMatrix) -> Tensor:
        return matrix.data.new_empty(0, matrix.in_features, dtype=self.dtype)

    def _compile(self, x: Activations, plan: MatmulPlan, matrix: PackedMatrix, result: torch.dtype) -> None:
        for tile in plan.possible_tiles(self.gpu):
            matmul.matmul(x, matrix, result, plan, tile, self.gpu)


def _write(group: PackedMatrix, index: int, weight: Weight, pin: bool) -> None:
    group.check_accepts(weight)
    packing.write(packing.member(group, index), weight, pin)
