"""How a matmul is cut into programs: its split-K, which the matrix fixes, and its tile, which suits the batch.

A narrow matrix has too few tiles to fill the GPU in a decode step, so its inputs are cut into splits. The splits set
the reduction order, so they depend on the matrix and the GPU alone. The tile does not change any bit. It also says who
adds the splits up: one program in its registers, or a second kernel after a program for each split.

In deterministic mode, the splits depend on the number of inputs alone. A rank's shard of the output features then has
the bits that the whole matrix has. So a wide matrix is split too, although only its shards would need it.

The rules here are estimates that no GPU has timed. The tile table overrides the choice of tile.
"""

import functools
from typing import NamedTuple

import torch

from steadylm.kernels.cuda.elementwise import type_name
from steadylm.kernels.cuda.language import ceil_div, padded
from steadylm.kernels.float_formats import MXFP4, NVFP4
from steadylm.kernels.interface import PackedMatrix
from steadylm.kernels.platform import GpuInfo, KernelOptions


class MatmulTile(NamedTuple):
    features: int
    tokens: int
    depth: int
    warps: int
    stages: int
    parallel_splits: int = 0
    """1 if each split has a program of its own, and 0 if one program goes through them all."""


class _TileFamily(NamedTuple):
    defaults: tuple[MatmulTile, ...]
    """Those that the rules choose from, the largest first."""
    others: tuple[MatmulTile, ...]
    """Those that only the tile table can choose."""


# Every tile has 16 features or more for each warp. Triton then uses the GPU's own matrix instruction for all of them.
_PLAIN = _TileFamily(
    defaults=(
        MatmulTile(128, 256, 64, warps=8, stages=4),
        MatmulTile(128, 128, 64, warps=8, stages=5),
        MatmulTile(128, 64, 128, warps=4, stages=4),
        MatmulTile(64, 64, 128, warps=4, stages=6),
        MatmulTile(64, 16, 256, warps=4, stages=5),
    ),
    others=(
        MatmulTile(256, 128, 64, warps=8, stages=4),
        MatmulTile(128, 128, 64, warps=8, stages=3),
        MatmulTile(64, 128, 64, warps=4, stages=4),
        MatmulTile(64, 32, 128, warps=4, stages=4),
        MatmulTile(64, 16, 128, warps=4, stages=5),
    ),
)
_LEAN = _TileFamily(
    defaults=(
        MatmulTile(128, 128, 64, warps=8, stages=4),
        MatmulTile(64, 64, 64, warps=4, stages=5),
        MatmulTile(64, 16, 128, warps=4, stages=5),
    ),
    others=(
        MatmulTile(128, 64, 64, warps=8, stages=4),
        MatmulTile(64, 128, 64, warps=4, stages=4),
        MatmulTile(64, 32, 128, warps=4, stages=4),
        MatmulTile(128, 16, 128, warps=8, stages=4),
        MatmulTile(64, 16, 128, warps=4, stages=3),
    ),
)
"""For groups and for weights that are dequantized. They leave registers for scattered rows and for dequantizing."""
_FP8 = _TileFamily(
    defaults=(
        MatmulTile(128, 128, 128, warps=8, stages=4),
        MatmulTile(64, 64, 128, warps=4, stages=4),
        MatmulTile(64, 16, 128, warps=4, stages=6),
    ),
    others=(
        MatmulTile(128, 64, 128, warps=8, stages=4),
        MatmulTile(64, 128, 128, warps=4, stages=4),
        MatmulTile(64, 32, 128, warps=4, stages=5),
        MatmulTile(128, 16, 128, warps=8, stages=5),
        MatmulTile(64, 16, 128, warps=4, stages=4),
    ),
)
"""For FP8 tensor cores. A step is one block of scales deep."""
_FLOAT32 = _TileFamily(
    defaults=(MatmulTile(64, 32, 32, warps=4, stages=3),),
    others=(MatmulTile(64, 16, 32, warps=4, stages=3), MatmulTile(64, 64, 16, warps=4, stages=3)),
)

_NARROWEST = 64
"""The features of the narrowest tile. Only tiles of this width, and of at most as many tokens, have parallel splits."""
_SPLIT_UNIT = 256
"""A split is a whole number of these inputs. Every tile's depth divides it."""
_MIN_SPLIT_SIZE = 512
_MAX_SPLITS = 16
_MAX_FOLDING_TILE = 128 * 128
"""Elements. A program that goes through several splits has two accumulators, and larger ones would spill."""
_TOKEN_BUCKETS = tuple(2**power for power in range(25))
"""More than any step reaches, even where each token has a row for each attention head."""


class MatmulPlan(NamedTuple):
    """All that the launches for one matrix have in common, whatever the batch."""

    kernel: str
    shape: str
    """With `kernel`, the key in the tile table."""
    out_features: int
    num_matrices: int
    """The matrices of a group, and 0 for a single matrix."""
    splits: int
    split_size: int
    """The inputs of each split but the last, which may have fewer."""
    programs_to_fill_gpu: int
    """The number of programs that keeps the GPU's memory busy."""
    defaults: tuple[MatmulTile, ...]
    candidates: tuple[MatmulTile, ...]

    def tile(self, rows: int, gpu: GpuInfo) -> MatmulTile:
        """`rows` counts the result's: the tokens, or in a grouped matmul their choices."""
        return gpu.tiles.choose(self.kernel, self.shape, rows, self._default_tile(rows, gpu), lambda: self.candidates)

    def possible_tiles(self, gpu: GpuInfo) -> set[MatmulTile]:
        """Every tile that `tile` can return."""
        tiles = {*self.defaults, *(_with_parallel_splits(self.defaults) if self.splits > 1 else ())}
        for rows in _TOKEN_BUCKETS:
            tiles.add(gpu.tiles.choose(self.kernel, self.shape, rows, self.defaults[0], lambda: self.candidates))
        return tiles

    def _default_tile(self, rows: int, gpu: GpuInfo) -> MatmulTile:
        if self.num_matrices:
            # The smallest tile that holds a matrix's even share of the rows, so that most matrices are read once.
            share = ceil_div(rows, self.num_matrices)
            tile = next((tile for tile in reversed(self.defaults) if tile.tokens >= share), self.defaults[0])
        else:
            # The fewest rows for the busiest processor to load. At these tiles, loading takes longer than multiplying.
            tile = min(
                self.defaults,
                key=lambda tile: ceil_div(self._programs(rows, tile), gpu.processors) * (tile.features + tile.tokens),
            )
        if self.splits > 1 and 2 * self._programs(rows, tile) <= self.programs_to_fill_gpu:
            return next(each for each in _with_parallel_splits(self.defaults) if each.tokens <= tile.tokens)
        return tile

    def _programs(self, rows: int, tile: MatmulTile) -> int:
        """Without parallel splits. For a group this assumes that the rows are spread evenly over its matrices."""
        token_tiles = max(ceil_div(rows, tile.tokens), min(rows, self.num_matrices))
        return token_tiles * ceil_div(self.out_features, tile.features)


def plan_matmul(
    matrix: PackedMatrix, dtype: torch.dtype, gpu: GpuInfo, options: KernelOptions, fp8: bool = False
) -> MatmulPlan:
    """`dtype` is the activations'. `fp8` says that they are quantized, for FP8 tensor cores."""
    quantization = matrix.format.name if matrix.format else ""
    if matrix.group_scales is not None and matrix.format not in (NVFP4, MXFP4):  # these have only one group size
        quantization += f"/{matrix.group_size}"
    count = matrix.data.shape[0] if matrix.data.ndim == 3 else 0
    sizes = count, matrix.out_features, matrix.in_features
    flags = options.enable_split_k, options.deterministic, fp8
    return _plan(*sizes, quantization, dtype, *flags, gpu.processors, gpu.shared_bytes, gpu.capability)


@functools.lru_cache(maxsize=1024)
def _plan(
    count: int,
    out_features: int,
    in_features: int,
    quantization: str,
    dtype: torch.dtype,
    split_k: bool,
    deterministic: bool,
    fp8: bool,
    processors: int,
    shared_bytes: int,
    capability: int,
) -> MatmulPlan:
    # A program with quantized weights waits for each `dot`, so a processor needs two to stay busy.
    programs_to_fill_gpu = processors * (2 if quantization else 1)
    splits = min(in_features // _MIN_SPLIT_SIZE, _MAX_SPLITS) if split_k else 1
    if split_k and not deterministic:
        splits = min(splits, programs_to_fill_gpu // ceil_div(out_features, _NARROWEST))
    split_size = ceil_div(in_features, max(splits, 1) * _SPLIT_UNIT) * _SPLIT_UNIT
    splits = ceil_div(in_features, split_size)

    if fp8:
        family = _FP8
    elif dtype == torch.float32:
        family = _FLOAT32
    else:
        family = _LEAN if count or quantization else _PLAIN

    # Other GPUs than Hopper and data-center Blackwell hold both operands in registers too. Larger tiles spill there.
    most_tokens, most_depth = 256, 256
    if not 90 <= capability < 120:
        has_two_accumulators = splits > 1 or fp8
        most_tokens = 64 if quantization and has_two_accumulators else 128
        if count and quantization and splits > 1 and not fp8:
            most_depth = 64

    def fitted(tiles: tuple[MatmulTile, ...]) -> tuple[MatmulTile, ...]:
        """Each tile cut down to the matrix's depth, and to the GPU's registers and shared memory."""
        kept = []
        for tile in tiles:
            if splits == 1 or tile.features * tile.tokens <= _MAX_FOLDING_TILE:
                tokens = min(tile.tokens, most_tokens)
                depth = min(tile.depth, most_depth, padded(max(in_features, 32 if fp8 else 16)))
                stage_bytes = (tile.features + tokens) * depth * (1 if fp8 else dtype.itemsize)
                stages = min(tile.stages, shared_bytes // stage_bytes)
                kept.append(tile._replace(tokens=tokens, depth=depth, stages=stages))
        return tuple(dict.fromkeys(kept))

    candidates = fitted(family.defaults + family.others)
    if splits > 1:
        candidates += _with_parallel_splits(candidates)
    words = (
        "x".join(str(size) for size in (count, out_features, in_features) if size),
        type_name(dtype),
        quantization,
        f"in {splits} splits" if splits > 1 else "",
    )
    return MatmulPlan(
        kernel=("grouped_" if count else "") + ("fp8_matmul" if fp8 else "matmul"),
        shape=" ".join(filter(None, words)),
        out_features=out_features,
        num_matrices=count,
        splits=splits,
        split_size=split_size,
        programs_to_fill_gpu=programs_to_fill_gpu,
        defaults=fitted(family.defaults),
        candidates=candidates,
    )


def _with_parallel_splits(tiles: tuple[MatmulTile, ...]) -> tuple[MatmulTile, ...]:
    return tuple(tile._replace(parallel_splits=1) for tile in tiles if max(tile.features, tile.tokens) <= _NARROWEST)
