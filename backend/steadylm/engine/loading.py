"""From a checkpoint and the settings to an engine."""

import dataclasses
import gc
from collections.abc import Callable, Mapping

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.draft import open_draft
from steadylm.core.headers import Stored, read_headers
from steadylm.core.host import allowed_cores, release_freed_memory
from steadylm.core.settings import Settings
from steadylm.engine.devices import choose_kernels
from steadylm.engine.engine import Engine
from steadylm.engine.fleet import first_engines_share
from steadylm.engine.rehearsal import rehearse
from steadylm.engine.speculation import plan_speculation, speculation_notice
from steadylm.engine.unusable_gpu import cpu_fallback_notice
from steadylm.engine.weighing import held_bytes, survey_draft
from steadylm.kernels.cuda.tile_file import named_file
from steadylm.kernels.interface import FP8, Kernels
from steadylm.models.adapters import Adapters, serving_adapters
from steadylm.models.architectures import load_model
from steadylm.models.general.entry import Adapted
from steadylm.models.model import Model
from steadylm.models.ranks import ALONE, Ranks
from steadylm.models.survey import Survey
from steadylm.models.weights import Weights
from steadylm.runner.device import Device, open_device
from steadylm.runner.graphs import NO_GRAPHS, GraphConfig
from steadylm.runner.layout import table_windows
from steadylm.runner.out_of_memory import Stage, allocating
from steadylm.runner.pool import block_bytes
from steadylm.runner.runner import Runner
from steadylm.runner.sizing import check_weights_fit, free_bytes, plan_capacity, profiling_capacity
from steadylm.scheduling.capacity import Capacity
from steadylm.scheduling.scheduler import Scheduler
from steadylm.scheduling.spread import Spread, of_runner


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model on its device, from which engines are made."""

    model: Model
    kernels: Kernels
    settings: Settings
    draft_model: Model | None = None
    adapters: Adapters | None = None
    ranks: Ranks = ALONE

    @classmethod
    @allocating(Stage.WEIGHTS)
    def load(
        cls,
        checkpoint: Checkpoint,
        settings: Settings,
        progress: Callable[[str], None] = lambda line: None,
        ranks: Ranks = ALONE,
    ) -> "Loaded":
        kernels = choose_kernels(checkpoint, settings)
        served = cls.survey(checkpoint, settings, read_headers(checkpoint.weight_files()), ranks)
        smaller = open_draft(checkpoint, settings)
        draft = survey_draft(smaller, settings, read_headers(smaller.weight_files()), ranks) if smaller else None
        free = ranks.pooled_memory(kernels, free_bytes(kernels.device))
        check_weights_fit(held_bytes([served, draft], kernels, settings) * ranks.size, free)
        draft_model = draft.load(kernels, "Loading the draft model", progress) if draft else None
        loaded = served.load(kernels, "Loading the weights", progress)
        return dataclasses.replace(loaded, draft_model=draft_model) if draft else loaded

    @classmethod
    def survey(
        cls, checkpoint: Checkpoint, settings: Settings, tensors: Mapping[str, Stored] | None, ranks: Ranks = ALONE
    ) -> Survey["Loaded"]:
        def build(kernels: Kernels, weights: Weights) -> Loaded:
            """Run twice: first on the meta device, with weights that have only their shapes."""
            predicts = settings.speculative_decoding_type == "MTP"
            with serving_adapters(kernels, settings) as adapters:
                model = load_model(checkpoint, kernels, weights, settings.max_seq_len, adapters, predicts, ranks)
            return cls(model, kernels, settings, adapters=adapters, ranks=ranks)

        return Survey(build, tensors, checkpoint.quantisation).refusing_unused()

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.settings.kv_cache_dtype == "fp8" else self.kernels.kv_dtype

    @property
    def windows(self) -> tuple[int, ...]:
        return table_windows(self.model.cache_layers, self.draft_model.cache_layers if self.draft_model else ())

    @property
    def block_bytes(self) -> int:
        return self._block_bytes(self.model, self.windows)

    @property
    def draft_block_bytes(self) -> int:
        return self._block_bytes(self.draft_model, (0,)) if self.draft_model else 0

    def engine(self, capacity: Capacity, device: Device | None = None) -> Engine:
        """Under attention data parallelism, `capacity` is each rank's."""
        settings, kernels, spread = self.settings, self.kernels, self.settings.attention_dp_size
        seen = of_runner(capacity, spread)
        captured = kernels.never_waits and settings.use_cuda_graph and not isinstance(self.model, Adapted)
        speculation = plan_speculation(settings, kernels.device.type, self.model, self.draft_model)
        graphs = GraphConfig.of(settings, seen, speculation) if captured else NO_GRAPHS
        device = device or open_device(kernels.device)
        runner = Runner(
            self.model, kernels, device, seen, self.kv_dtype, graphs, self.draft_model, self.adapters, self.ranks
        )
        never_evict = settings.capacity_scheduler_policy == "GUARANTEED_NO_EVICT"
        overlap = (
            kernels.never_waits
            if settings.disable_overlap_scheduler is None
            else not settings.disable_overlap_scheduler
        )
        slots = self.adapters.num_slots if self.adapters else 0

        def scheduler(capacity: Capacity) -> Scheduler:
            return Scheduler(capacity, settings.kv_cache_enable_block_reuse, never_evict, speculation, slots)

        return Engine(Spread(scheduler, capacity, spread) if spread > 1 else scheduler(capacity), runner, overlap)

    @allocating(Stage.KV_POOL)
    def start(self, capacity: Capacity | None = None, notify: Callable[[str], None] = lambda notice: None) -> Engine:
        """`capacity` is that of an earlier engine, whose requests this one must be able to take over."""
        if capacity and self.kernels.never_waits:  # the pool's size is known, so the profiling run is skipped
            engine = self.engine(capacity)
            self._rehearse(engine, long_contexts=False)
            return engine
        free, device = self._warm_up(), self.kernels.device
        if device.type == "cpu" and not capacity:
            free = first_engines_share(free, self.settings.dp_size, self.ranks.size)
        free = self.ranks.pooled_memory(self.kernels, free)
        capacity = capacity or plan_capacity(
            self.settings, self.model, device, self.block_bytes, free, notify, self.draft_block_bytes, self.windows
        )
        host_blocks = self.ranks.least(self.kernels, capacity.num_host_blocks)  # each has measured the host by itself
        return self.engine(dataclasses.replace(capacity, num_host_blocks=host_blocks))

    def _rehearse(self, engine: Engine, long_contexts: bool = True) -> None:
        adapter = self.adapters.names[0] if self.adapters else ""
        rehearse(engine, self.model.vocab_size, adapter, long_contexts, self.settings.attention_dp_size)

    def _block_bytes(self, model: Model, windows: tuple[int, ...]) -> int:
        """On all ranks together."""
        size = self.settings.kv_cache_tokens_per_block
        return self.ranks.size * block_bytes(model.cache_layers, size, self.kv_dtype, windows)

    @allocating(Stage.WARM_UP)
    def _warm_up(self) -> int:
        """Run every kernel, so that no request waits for the compiler. Returns the memory that is left for the pool.

        On a GPU that is measured: after the largest steps that there can be, with the graphs and all rows' state held.
        """
        if not self.kernels.never_waits:
            self._rehearse(self.engine(Capacity(1, 2, 4, 1, 4)))
            return free_bytes(self.kernels.device)
        engine = self.engine(profiling_capacity(self.settings, self.model, self.kernels.device, self.windows))
        self._rehearse(engine)
        free = free_bytes(self.kernels.device)  # torch still holds all that those steps needed
        del engine
        gc.collect()
        torch.cuda.empty_cache()
        return free


def load_engine(
    checkpoint: Checkpoint,
    settings: Settings,
    progress: Callable[[str], None],
    capacity: Capacity | None = None,
    ranks: Ranks = ALONE,
) -> tuple[Loaded, Engine]:
    if notice := cpu_fallback_notice(settings):
        progress(notice)
    loaded = Loaded.load(checkpoint, settings, progress, ranks)
    release_freed_memory()
    if loaded.adapters:
        progress(f"Adapters: {len(loaded.adapters.names)} served, {loaded.adapters.num_slots} at a time")
    device = loaded.kernels.device
    steady = settings.deterministic if loaded.kernels.never_waits else settings.kernels != "reference"
    if isinstance(loaded.model, Adapted):
        progress(loaded.model.notice(steady))
        steady = False  # on a GPU
    if device.type == "cuda":
        invariant = "the same" if steady else "not the same"
        progress(f"On {torch.cuda.get_device_name(device)}; answers are {invariant} under any load (deterministic)")
    elif settings.dtype == "bfloat16" and loaded.kernels.kv_dtype is torch.float32:
        progress("Ignoring dtype bfloat16: it needs the CPU's own kernels, and a processor with a bfloat16 unit")
    if device.type == "cpu" and ranks.size > (cores := allowed_cores()):
        progress(f"There are more ranks than cores ({ranks.size} and {cores}), so they take turns; lower tp_size.")
    if notice := speculation_notice(settings, loaded.model):
        progress(notice)
    progress("Compiling the kernels (cached after the first start)")
    engine = loaded.start(capacity, progress)
    if named_file(settings.tile_table):
        card = getattr(loaded.kernels, "card", None)
        progress(card.tiles.usage() if card else "Ignoring tile_table: only the GPU kernels have tiles")
    return loaded, engine
