"""Loads a checkpoint, sizes the KV cache, and builds an `Engine`."""

import dataclasses
import gc
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from steadylm.checkpoint.checkpoint import Checkpoint, TensorInfo, read_headers
from steadylm.checkpoint.hub import draft_error, open_draft
from steadylm.checkpoint.pooling import dense_tensors, is_bare_model, pooling_config_of
from steadylm.checkpoint.tensor_parallel import can_shard_draft
from steadylm.config.settings import Settings
from steadylm.engine.devices import choose_kernels, cpu_fallback_notice
from steadylm.engine.engine import Engine
from steadylm.engine.precision_notices import cpu_precision_notices
from steadylm.engine.vision import Vision, load_vision
from steadylm.engine.warmup import warm_up, warm_up_pooling
from steadylm.kernels.cuda.tile_table import custom_table_path
from steadylm.kernels.interface import FP8, Kernels
from steadylm.models.architectures import load_model
from steadylm.models.interface import Model
from steadylm.models.loader import DryRun, WeightLoader
from steadylm.models.lora import LoRAManager, open_lora_manager
from steadylm.models.pooling import PoolingModel
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.models.transformers_backend import FallbackModel
from steadylm.runner.cuda_graphs import NO_GRAPHS, GraphConfig
from steadylm.runner.device import Device, open_device
from steadylm.runner.kv_cache import block_bytes, choose_kv_cache_groups, snapshot_blocks
from steadylm.runner.memory_plan import (
    StateSize,
    check_weights_fit,
    first_engine_memory_budget,
    fit_batch_size,
    plan_capacity,
    plan_encoder_capacity,
    profiling_capacity,
)
from steadylm.runner.model_runner import ModelRunner
from steadylm.runner.out_of_memory import Stage, allocating
from steadylm.runner.pooling_runner import PoolingRunner
from steadylm.runner.recurrent_state import state_bytes
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.dp_attention import DPAttentionScheduler, runner_capacity
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION, KVCacheGroup
from steadylm.scheduler.scheduler import Scheduler
from steadylm.spec_decode import create_proposer, max_rewind, mtp_fallback_notice, spec_decode_config
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores, release_freed_memory


@dataclasses.dataclass(frozen=True)
class EngineBuilder:
    """A model that is loaded on its device. It can build several engines, such as one to profile and one to serve."""

    model: Model
    kernels: Kernels
    settings: Settings
    draft_model: Model | None = None
    lora_manager: LoRAManager | None = None
    tp_group: TPGroup = SINGLE_RANK
    weight_formats: tuple[torch.dtype | str, ...] = ()
    """The dtypes and quantized formats of the checkpoint's matrices."""
    vision: Vision | None = None

    @classmethod
    @allocating(Stage.WEIGHTS)
    def load(
        cls,
        checkpoint: Checkpoint,
        settings: Settings,
        progress: Callable[[str], None] = lambda line: None,
        tp_group: TPGroup = SINGLE_RANK,
    ) -> "EngineBuilder":
        kernels = choose_kernels(checkpoint, settings)
        target = cls.dry_run(checkpoint, settings, read_headers(checkpoint.weight_files()), tp_group)
        draft_checkpoint = open_draft(checkpoint, settings)
        draft = (
            dry_run_draft(draft_checkpoint, settings, read_headers(draft_checkpoint.weight_files()), tp_group)
            if draft_checkpoint
            else None
        )
        free = tp_group.pooled_memory(kernels, kernels.platform.free_memory())
        check_weights_fit(held_bytes([target, draft], kernels) * tp_group.size, free)
        draft_model = draft.load(kernels, "Loading the draft model", progress) if draft else None
        builder = target.load(kernels, "Loading the weights", progress)
        return dataclasses.replace(builder, draft_model=draft_model, weight_formats=tuple(target.weight_counts))

    @classmethod
    def dry_run(
        cls,
        checkpoint: Checkpoint,
        settings: Settings,
        tensors: Mapping[str, TensorInfo] | None,
        tp_group: TPGroup = SINGLE_RANK,
    ) -> DryRun["EngineBuilder"]:
        """Builds the model from the tensors' shapes alone, which checks the checkpoint and counts its bytes."""
        if pooling := pooling_config_of(checkpoint, settings):
            settings = dataclasses.replace(settings, max_seq_len=pooling.max_seq_len)
            if tensors is not None:
                tensors = {**tensors, **dense_tensors(checkpoint.folder, pooling)}

        def build(kernels: Kernels, weights: WeightLoader) -> EngineBuilder:
            """Run twice: first on the meta device, with weights that have only their shapes."""
            load_mtp = settings.speculative_decoding_type == "MTP"
            with open_lora_manager(kernels, settings) as lora_manager:
                model = load_model(
                    checkpoint,
                    kernels,
                    weights,
                    settings.max_seq_len,
                    lora_manager,
                    load_mtp,
                    tp_group,
                    pooling,
                    max_rewind(settings),
                )
            return cls(model, kernels, settings, lora_manager=lora_manager, tp_group=tp_group)

        try:
            return DryRun(build, tensors, checkpoint.quant_config)
        except SetupError as error:
            if pooling or not is_bare_model(checkpoint.config):
                raise
            raise SetupError(f"{error} If it is an embedding model without an LM head, set task to embed.") from None

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.settings.kv_cache_dtype == "fp8" else self.kernels.kv_dtype

    @property
    def kv_cache_groups(self) -> tuple[KVCacheGroup, ...]:
        return choose_kv_cache_groups(
            self.model.kv_cache_specs, self.draft_model.kv_cache_specs if self.draft_model else ()
        )

    @property
    def block_bytes(self) -> int:
        return self._block_bytes(self.model, self.kv_cache_groups)

    @property
    def draft_block_bytes(self) -> int:
        return self._block_bytes(self.draft_model, (FULL_ATTENTION,)) if self.draft_model else 0

    @property
    def state_size(self) -> StateSize:
        """A batch slot's state is padded to the blocks that its snapshot fills."""
        blocks = self._snapshot_blocks(self.settings.kv_cache_tokens_per_block, self.kv_cache_groups)
        draft_bytes = state_bytes(self.draft_model.kv_cache_specs) if self.draft_model else 0
        return StateSize(blocks * self.block_bytes + self.tp_group.size * draft_bytes, blocks)

    def build(self, capacity: Capacity, device: Device | None = None) -> Engine:
        """Under attention data parallelism, `capacity` is each rank's. Its `snapshot_blocks` is filled in here."""
        blocks = self._snapshot_blocks(capacity.block_size, capacity.groups)
        capacity = dataclasses.replace(capacity, snapshot_blocks=blocks)
        settings, kernels, platform = self.settings, self.kernels, self.kernels.platform
        device = device or open_device(kernels.device)
        never_preempt = settings.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        disabled = settings.disable_overlap_scheduler
        overlap = platform.overlap_by_default if disabled is None else not disabled
        if isinstance(self.model, PoolingModel):
            reuse_prefixes = settings.kv_cache_enable_block_reuse
            return Engine(
                Scheduler(capacity, reuse_prefixes, never_preempt, pooled_positions=self.model.pooled_positions),
                PoolingRunner(self.model, kernels, device, capacity, self.kv_dtype),
                overlap,
            )
        dp_size = settings.attention_dp_size
        whole_batch = runner_capacity(capacity, dp_size)
        proposer = create_proposer(settings, self.model, self.draft_model)
        speculation = spec_decode_config(settings, platform, proposer) if proposer else None
        graphs = NO_GRAPHS
        if platform.supports_cuda_graphs and settings.use_cuda_graph and not isinstance(self.model, FallbackModel):
            graphs = GraphConfig.of(settings, whole_batch, speculation)
        vision = self.vision.for_runner(self.model, self.tp_group) if self.vision else None
        runner = ModelRunner(
            self.model,
            kernels,
            device,
            whole_batch,
            self.kv_dtype,
            graphs,
            proposer,
            self.lora_manager,
            self.tp_group,
            vision,
        )
        lora_slots = self.lora_manager.num_slots if self.lora_manager else 0

        def new_scheduler(capacity: Capacity) -> Scheduler:
            return Scheduler(capacity, settings.kv_cache_enable_block_reuse, never_preempt, speculation, lora_slots)

        scheduler = DPAttentionScheduler(new_scheduler, capacity, dp_size) if dp_size > 1 else new_scheduler(capacity)
        return Engine(scheduler, runner, overlap)

    @allocating(Stage.KV_POOL)
    def start(self, capacity: Capacity | None = None, notify: Callable[[str], None] = lambda notice: None) -> Engine:
        """Sizes, builds and warms up the engine that serves.

        After a restart, `capacity` is that of the previous engine, whose requests this one must be able to take over.
        """
        platform = self.kernels.platform
        if not capacity and not self.kv_cache_groups:
            capacity = plan_encoder_capacity(self.settings, self.model, platform, notify)
        if capacity and (platform.profiles_memory or not capacity.has_kv_cache):  # the size is known, so skip profiling
            engine = self.build(capacity)
            self._run_warmup_steps(engine, long_contexts=False)
            return engine
        free = self._profile_free_memory()
        if not platform.is_gpu and not capacity:
            free = first_engine_memory_budget(free, self.settings.dp_size, self.tp_group.size)
        free = self.tp_group.pooled_memory(self.kernels, free)
        capacity = capacity or self._plan_capacity(free, notify)
        # Each rank has measured the host's free memory separately.
        num_cpu_blocks = self.tp_group.all_reduce_min(self.kernels, capacity.num_cpu_blocks)
        return self.build(dataclasses.replace(capacity, num_cpu_blocks=num_cpu_blocks))

    def _plan_capacity(self, free: int, notify: Callable[[str], None]) -> Capacity:
        """Sets memory aside for images, and gives the rest to `plan_capacity`. `free` is that of all ranks together."""
        platform, vision = self.kernels.platform, None
        if self.vision:
            num_memories = self.tp_group.size if platform.is_gpu else 1
            vision, reserved = self.vision.plan(
                self.settings, self.model, self.kernels.dtype, free // num_memories, notify
            )
            free -= reserved * num_memories
        capacity = plan_capacity(
            self.settings,
            self.model,
            platform,
            self.block_bytes,
            free,
            notify,
            self.draft_block_bytes,
            self.kv_cache_groups,
            self.state_size,
        )
        return dataclasses.replace(capacity, vision=vision)

    def _run_warmup_steps(self, engine: Engine, long_contexts: bool = True) -> None:
        if isinstance(self.model, PoolingModel):  # the CPU kernels have no variants by size
            warm_up_pooling(engine, every_size=self.kernels.platform.profiles_memory)
            return
        adapter = self.lora_manager.warmup_name if self.lora_manager else ""
        warm_up(engine, self.model.vocab_size, adapter, long_contexts, self.settings.attention_dp_size)

    def _block_bytes(self, model: Model, groups: tuple[KVCacheGroup, ...]) -> int:
        """The size of one block, summed over all ranks."""
        size = self.settings.kv_cache_tokens_per_block
        return self.tp_group.size * block_bytes(model.kv_cache_specs, size, self.kv_dtype, groups)

    def _snapshot_blocks(self, block_size: int, groups: tuple[KVCacheGroup, ...]) -> int:
        return snapshot_blocks(self.model.kv_cache_specs, block_size, self.kv_dtype, groups)

    @allocating(Stage.WARM_UP)
    def _profile_free_memory(self) -> int:
        """Runs every kernel, so that no request waits for the compiler. Returns the bytes left for the KV cache.

        On a GPU that is measured after the largest possible steps, while the CUDA graphs and the input batch are
        allocated. The recurrent state counts as part of the KV cache.
        """
        platform = self.kernels.platform
        if not platform.profiles_memory:
            self._run_warmup_steps(self.build(Capacity(1, 2, 4, 1, 4)))
            return platform.free_memory()
        capacity, state = profiling_capacity(self.settings, self.model, platform, self.kv_cache_groups), self.state_size
        if state.live_bytes:  # the state of all batch slots might not even fit for profiling
            free = self.tp_group.pooled_memory(self.kernels, platform.free_memory())
            capacity = dataclasses.replace(
                capacity, max_batch_size=fit_batch_size(self.settings, platform, state, free)
            )
        engine = self.build(capacity)
        self._run_warmup_steps(engine)
        free = platform.free_memory()  # torch still holds all that those steps needed
        free += state.total_bytes(capacity.max_batch_size) // self.tp_group.size
        del engine
        gc.collect()
        platform.empty_cache()
        return free


def load_engine(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: Callable[[str], None],
    capacity: Capacity | None = None,
    tp_group: TPGroup = SINGLE_RANK,
) -> tuple[EngineBuilder, Engine]:
    if notice := cpu_fallback_notice(settings):
        progress(notice)
    builder = EngineBuilder.load(checkpoint, settings, progress, tp_group)
    vision = load_vision(checkpoint, settings, builder.model, builder.kernels, tp_group, capacity, progress)
    builder = dataclasses.replace(builder, vision=vision)
    release_freed_memory()
    if builder.lora_manager:
        progress(f"Adapters: {len(builder.lora_manager.names)} served, {builder.lora_manager.num_slots} at a time")
    if isinstance(builder.model, PoolingModel):
        if not builder.kv_cache_groups and (context := builder.model.context_length) < (settings.max_seq_len or 0):
            progress(f"max_seq_len is lowered from {settings.max_seq_len:,} to the model's {context:,} positions.")
        progress(f"Task: {builder.model.pooling.describe()}")
    platform = builder.kernels.platform
    batch_invariant = platform.batch_invariant
    if isinstance(builder.model, FallbackModel):
        progress(builder.model.notice(batch_invariant))
        batch_invariant = False  # torch's own GPU kernels depend on the batch
    if platform.is_gpu:
        invariant = "the same" if batch_invariant else "not the same"
        progress(f"On {platform.device_name()}; answers are {invariant} under any load (deterministic)")
    else:
        for line in cpu_precision_notices(settings, builder.weight_formats):
            progress(line)
    if not platform.is_gpu and tp_group.size > (cores := allowed_cores()):
        progress(f"There are more ranks than cores ({tp_group.size} and {cores}), so they take turns; lower tp_size.")
    if notice := mtp_fallback_notice(settings, builder.model):
        progress(notice)
    progress("Compiling the kernels (cached after the first start)")
    engine = builder.start(capacity, progress)
    while engine.runner.prefault():
        pass
    if custom_table_path(settings.tile_table):
        tiles = platform.tile_table
        progress(tiles.usage() if tiles else "Ignoring tile_table: only the GPU kernels have tiles")
    return builder, engine


def release_engine_memory() -> None:
    """Call this once nothing refers to an engine or its builder, so that the next one finds their memory free."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
    release_freed_memory()


def dry_run_draft(
    draft: Checkpoint, settings: Settings, tensors: Mapping[str, TensorInfo] | None, tp_group: TPGroup = SINGLE_RANK
) -> DryRun[Model]:
    try:
        build = partial(
            load_model,
            draft,
            max_seq_len=settings.max_seq_len,
            tp_group=tp_group if can_shard_draft(draft, settings) else SINGLE_RANK,
            max_rewind=max_rewind(settings),
        )
        return DryRun(build, tensors, draft.quant_config)
    except SetupError as error:
        raise draft_error(error) from None


def held_bytes(dry_runs: Iterable[DryRun[Any] | None], kernels: Kernels) -> int:
    return sum(dry_run.held_bytes(kernels.platform) for dry_run in dry_runs if dry_run)
