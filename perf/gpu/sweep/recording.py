"""Finds the tile choices that a model makes, by running its steps and recording each call to the kernels.

A recorded call keeps its arguments, so the sweep can make it again with another tile. No kernel is listed here: a new
one is tuned as soon as a model's step reaches it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.gpu.models import load_random
from perf.gpu.random_weights import WeightFormat
from perf.gpu.shapes import Config
from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.model_types import normalize_config
from steadylm.config.settings import Settings
from steadylm.engine.builder import EngineBuilder
from steadylm.engine.devices import gpu_dtype
from steadylm.kernels.cuda.backend import CudaKernels
from steadylm.kernels.cuda.tile_table import EVERY_COUNT, Tile, TileKey, TileTable, token_bucket
from steadylm.kernels.interface import (
    FP8,
    AttentionMetadata,
    ForwardBatch,
    Heads,
    Kernels,
    KVCache,
    LogitsAdjustments,
    MLADecompressor,
    MLAVectors,
    PackedMatrix,
    SamplingMetadata,
)
from steadylm.kernels.platform import GpuInfo, KernelOptions
from steadylm.kernels.weights import Weight
from steadylm.models.interface import LayerKVCache
from steadylm.scheduler.kv_cache.spec import RecurrentStateSpec, SharedKVSpec

Tiles = Mapping[TileKey, Any]
"""A kernel's own NamedTuple for each key."""

_LAYERS = 2
"""Enough for one layer of each kind."""
_CALLS_PER_KEY = 6


class StepShape(NamedTuple):
    """A batch of sequences that are all alike."""

    sequences: int
    new_tokens: int
    """Of each sequence."""
    cached_tokens: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.new_tokens

    @property
    def length(self) -> int:
        return self.cached_tokens + self.new_tokens

    def __str__(self) -> str:
        if self.new_tokens == 1:
            return f"decode {self.sequences} at {self.length}"
        return f"prefill {self.tokens} after {self.cached_tokens}"


@dataclass(frozen=True)
class ModelCase:
    """A model and the settings to run it with."""

    name: str
    config: Config
    weight_format: WeightFormat | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def deterministic(self) -> bool:
        return bool(self.settings.get("deterministic"))

    def in_both_modes(self) -> list["ModelCase"]:
        settings = {**self.settings, "deterministic": True}
        return [self, dataclasses.replace(self, name=f"{self.name}, deterministic", settings=settings)]

    def __hash__(self) -> int:
        return hash(self.name)


class Choice(NamedTuple):
    """What a kernel offered the table."""

    fallback: Any
    candidates: Callable[[], Iterable[Any]]

    def alternatives(self) -> list[Any]:
        return [tile for tile in dict.fromkeys(self.candidates()) if tile != self.fallback]


class RecordingTable(TileTable):
    """Answers with the tiles in `forced`, and notes what it was asked."""

    def __init__(self) -> None:
        super().__init__()
        self.forced: Tiles = {}
        self.asked: dict[TileKey, Choice] = {}

    def choose(
        self, kernel: str, shape: str, tokens: int | None, fallback: Tile, candidates: Callable[[], Iterable[Tile]]
    ) -> Tile:
        key = TileKey(kernel, shape, EVERY_COUNT if tokens is None else token_bucket(tokens))
        self.asked[key] = Choice(fallback, candidates)
        tile: Tile = self.forced.get(key, fallback)
        return tile


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call to a method of `Kernels` that consulted the table."""

    method: str
    arguments: tuple[Any, ...]
    step: StepShape
    choices: Mapping[TileKey, Choice]


@dataclass(frozen=True, eq=False)
class Decompression:
    """Stands for a layer's `MLADecompressor`, so that its calls are recorded like those of `Kernels`."""

    decompressor: MLADecompressor
    kv_b_proj: Weight
    heads: int
    key_size: int
    kernels: Any

    def may_take(self, batch: AttentionMetadata) -> bool:
        return self.decompressor.may_take(batch)

    def attend_absorbed(self, queries: MLAVectors, batch: AttentionMetadata, cache: KVCache, scale: float) -> Any:
        """For all sequences. That tunes the absorbed form for the large steps of short prompts, which it serves."""
        return self.kernels.attend_mla(queries, batch, cache, scale)

    def attend(self, queries: MLAVectors, batch: AttentionMetadata, cache: KVCache, scale: float, out: Tensor) -> None:
        out.copy_(self.kernels.attend_decompressed(self, queries, batch, cache, scale))

    def result(self, queries: MLAVectors, batch: AttentionMetadata, cache: KVCache, scale: float) -> Tensor:
        """Every row is written, as the sweep's prefill steps have one sequence."""
        out = queries.nope.new_empty(len(queries.nope), self.kv_b_proj.shape[0] // self.heads - self.key_size)
        self.decompressor.attend(queries, batch, cache, scale, out)
        return out


class Recording:
    """A case's model on a device, and the distinct calls that its steps have made."""

    def __init__(self, case: ModelCase, steps: Sequence[StepShape], device: torch.device, card: GpuInfo) -> None:
        settings = {"max_seq_len": max(step.length for step in steps) + 1, **case.settings}
        dtype = gpu_dtype(Checkpoint(Path(), normalize_config(case.config)), Settings(**settings))
        self._table = RecordingTable()
        self.kernels = CudaKernels(
            device,
            torch.float32 if device.type == "cpu" else dtype,
            KernelOptions.of(Settings(**settings)),
            card._replace(tiles=self._table),
        )
        self._calls: dict[tuple[Any, ...], RecordedCall] = {}
        self._weights: dict[int, tuple[PackedMatrix, list[Weight]]] = {}
        self._step: StepShape | None = None
        self._intercept()
        loaded = load_random(
            case.config, device, layers=_LAYERS, weight_format=case.weight_format, gpu_kernels=self.kernels, **settings
        )
        self._run_steps(loaded, steps)

    def choices(self) -> dict[TileKey, Choice]:
        return {key: choice for call in self._calls.values() for key, choice in call.choices.items()}

    def calls_for(self, key: TileKey) -> list[RecordedCall]:
        """The calls to judge a key's tile by, spread from the first step to the last.

        Attention asks for its decode tile and its prefill tile in every step, although one of them has little to do. So
        a key with a token bucket is judged by the smallest steps that ask for it, and of those by the prefills.
        """
        calls = [call for call in self._calls.values() if key in call.choices]
        if key.token_bucket != EVERY_COUNT:
            smallest = min((call.step.tokens, call.step.sequences) for call in calls)
            calls = [call for call in calls if (call.step.tokens, call.step.sequences) == smallest]
        if len(calls) <= _CALLS_PER_KEY:
            return calls
        return [calls[index * (len(calls) - 1) // (_CALLS_PER_KEY - 1)] for index in range(_CALLS_PER_KEY)]

    def replay(self, method: str, arguments: Sequence[Any], tiles: Tiles) -> Any:
        """Calls the kernels with these tiles in place of the fallbacks."""
        self._table.forced = tiles
        return getattr(self.kernels, method)(*arguments)

    def weights_of(self, matrix: PackedMatrix) -> list[Weight]:
        """What was packed into the matrix or the group, as the checkpoint had it."""
        return self._weights[id(matrix.data)][1]

    def _intercept(self) -> None:
        kernels = self.kernels
        pack, pack_group, pack_decompressor = kernels.pack, kernels.pack_group, kernels.pack_mla_decompressor

        def packed(matrix: PackedMatrix, weights: list[Weight]) -> PackedMatrix:
            self._weights[id(matrix.data)] = matrix, weights
            return matrix

        def keeping_pack(weight: Weight, exact: bool = False) -> PackedMatrix:
            return packed(pack(weight, exact), [weight])

        def keeping_pack_group(weights: Iterable[Weight], count: int, exact: bool = False) -> PackedMatrix:
            kept = list(weights)
            return packed(pack_group(kept, count, exact), kept)

        def recording_decompressor(kv_b_proj: Weight, heads: int, key_size: int) -> Decompression | None:
            decompressor = pack_decompressor(kv_b_proj, heads, key_size)
            return Decompression(decompressor, kv_b_proj, heads, key_size, kernels) if decompressor else None

        for name, member in vars(Kernels).items():
            if callable(member) and not name.startswith("_"):
                setattr(kernels, name, partial(self._record, name, getattr(kernels, name)))
        vars(kernels).update(
            pack=keeping_pack,
            pack_group=keeping_pack_group,
            pack_mla_decompressor=recording_decompressor,
            attend_decompressed=partial(self._record, "attend_decompressed", Decompression.result),
        )

    def _record(self, method: str, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if (step := self._step) is None:  # loading, replaying, or inside another call
            return function(*arguments, **named)
        self._step, self._table.asked = None, {}
        result = function(*arguments, **named)
        self._step, choices, self._table.asked = step, self._table.asked, {}
        if choices:
            assert not named, f"The sweep replays positional arguments only, and {method} was given {list(named)}."
            signature = method, *(_signature(argument, step) for argument in arguments)
            self._calls.setdefault(signature, RecordedCall(method, arguments, step, choices))
        return result

    def _run_steps(self, loaded: EngineBuilder, steps: Sequence[StepShape]) -> None:
        model, kernels, block_size = loaded.model, self.kernels, loaded.settings.kv_cache_tokens_per_block
        blocks = max(step.sequences * -(-step.length // block_size) for step in steps)
        num_slots = max(step.sequences for step in steps) + 1  # with the padding slot
        storages, layer_caches = [], list[LayerKVCache]()
        for spec in model.kv_cache_specs:
            if isinstance(spec, SharedKVSpec):
                layer_caches.append(layer_caches[spec.source])
            elif isinstance(spec, RecurrentStateSpec):  # its kernels have no tiles to choose
                state = kernels.allocate((num_slots, spec.state_elements), torch.float32)
                layer_caches.append(LayerKVCache(KVCache(state, state)))
            else:
                shape = spec.token_shape.num_planes, blocks, block_size * spec.token_shape.num_features
                storages.append(kernels.allocate(shape, loaded.kv_dtype))
                layer_caches.append(LayerKVCache(kernels.kv_cache(storages[-1], block_size, Heads(*spec.heads))))
        forward = model.bind_kv_cache(layer_caches)
        _fill_randomly(storages)
        for step in steps:
            batch = _batch(step, blocks, block_size, model.context_length, kernels.device)
            token_ids = torch.randint(model.vocab_size, (step.tokens,), device=kernels.device)
            self._step = step
            states = forward(
                ForwardBatch(token_ids, (batch,), logits_indices=torch.arange(step.tokens, device=kernels.device))
            )
            if step.new_tokens == 1:
                model.compute_logits(states)
                _sample(kernels, step.sequences, model.vocab_size)
            self._step = None
        _fill_randomly(storages)  # or a kernel that stores nothing would find the right values there already


def _signature(argument: Any, step: StepShape) -> Any:
    """What tells a call from the same call in another layer or step."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if isinstance(argument, AttentionMetadata):
        return step
    if isinstance(argument, Decompression):
        return argument.kv_b_proj.shape
    if isinstance(argument, tuple):
        return tuple(_signature(each, step) for each in argument)
    return argument


def _fill_randomly(storages: Iterable[Tensor]) -> None:
    for storage in storages:
        noise = torch.randn(storage.shape, device=storage.device)
        storage.copy_(noise.to(torch.float8_e4m3fn).view(FP8) if storage.dtype == FP8 else noise)


def _batch(step: StepShape, blocks: int, block_size: int, max_length: int, device: torch.device) -> AttentionMetadata:
    """Each sequence has blocks of its own, scattered over the pool. The bounds are those of a captured step."""
    shuffled = torch.randperm(blocks, generator=torch.Generator().manual_seed(0))
    tables = shuffled[: step.sequences * -(-step.length // block_size)].view(step.sequences, -1)
    positions = torch.arange(step.cached_tokens, step.length)
    slots = tables[:, positions // block_size] * block_size + positions % block_size
    return AttentionMetadata(
        positions=positions.repeat(step.sequences).to(device),
        slot_mapping=slots.flatten().to(device),
        query_starts=torch.arange(0, step.tokens + 1, step.new_tokens).to(device),
        batch_slots=torch.arange(step.sequences).to(device),
        block_tables=tables.to(device),
        max_seq_len=max_length,
        padded=step.new_tokens > 1,
    )


def _sample(kernels: Kernels, rows: int, vocabulary: int) -> None:
    """The sampler's calls, on logits that are as peaked as a trained model's. Every other row is greedy."""
    device = kernels.device
    logits, row = 4 * torch.randn(rows, vocabulary, device=device), torch.arange(rows, device=device)
    adjustments = LogitsAdjustments(
        bias=torch.randn(rows, vocabulary, device=device),
        counts=torch.randint(4, (rows, vocabulary), dtype=torch.int32, device=device),
        penalties=torch.full((rows, 3), 1.1, device=device),
        masks=torch.randint(1, 256, (rows, -(-vocabulary // 8)), dtype=torch.uint8, device=device),
    )
    kernels.adjust_logits(logits.clone(), row, row, adjustments)
    draws = SamplingMetadata(
        temperature=0.8 * (1 - row % 2),
        top_k=torch.full_like(row, 50),
        top_p=torch.full((rows,), 0.9, device=device),
        min_p=torch.zeros(rows, device=device),
        uniform=kernels.uniforms(row, row, row),
    )
    kernels.sample(logits, draws)
    kernels.logprobs(logits, torch.randint(vocabulary, (rows, 2), device=device))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among a call's arguments or results, other than packed weights and the batch's indices."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple) and not isinstance(value, PackedMatrix):
        for each in value:
            yield from tensors_in(each)
