"""Loads a checkpoint's vision tower and image processor, and plans their memory.

A model that cannot have its tower still serves text. The start then says why, and requests with images are refused.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from steadylm.checkpoint.checkpoint import Checkpoint, TensorInfo, read_headers
from steadylm.checkpoint.pooling import pooling_config_of
from steadylm.config.settings import Settings
from steadylm.kernels.interface import Kernels
from steadylm.models.context import BuildContext
from steadylm.models.interface import Model
from steadylm.models.loader import DryRun, WeightLoader
from steadylm.models.pooling import PoolingModel
from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.models.vision.interface import VisionEncoder
from steadylm.models.vision.towers import TOWERS
from steadylm.multimodal.registry import load_image_processor, why_no_images
from steadylm.runner.memory_plan import token_flops
from steadylm.runner.model_runner import VisionModel
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.encoder_cache import VisionCapacity
from steadylm.system.errors import SetupError

if TYPE_CHECKING:
    from steadylm.multimodal.processor import ImageProcessor

_MIN_SPARE_BYTES = 2**30
"""The tower is left out if it would leave less than this for the KV cache and the activations."""
_MAX_CACHE_FRACTION, _MAX_RESERVED_FRACTION = 1 / 8, 1 / 4
"""Of the free memory, so that a server which gets no images keeps most of its KV cache."""


@dataclass(frozen=True)
class Vision:
    """Only rank 0 has the tower's weights. The other ranks have the dry run's tower, which describes it."""

    encoder: VisionEncoder
    processor: "ImageProcessor"

    def for_runner(self, model: Model, tp_group: TPGroup = SINGLE_RANK) -> VisionModel:
        return VisionModel(self.encoder, self.processor.preprocess, token_flops(model, 0) // (2 * tp_group.size))

    def capacity(self, model: Model, dtype: torch.dtype, cache_bytes: int) -> VisionCapacity:
        token_bytes = model.hidden_size * (1 + self.encoder.num_deepstack_levels) * dtype.itemsize
        return VisionCapacity(cache_bytes, token_bytes, self.encoder.bidirectional)

    def plan(
        self, settings: Settings, model: Model, dtype: torch.dtype, free: int, notify: Callable[[str], None]
    ) -> tuple[VisionCapacity, int]:
        """Returns the encoder cache's limits, and how many of the `free` bytes to keep for it and for the tower."""
        cache_bytes = min(settings.encoder_cache_bytes, int(free * _MAX_CACHE_FRACTION))
        if cache_bytes < settings.encoder_cache_bytes:
            notify(f"encoder_cache_bytes is lowered to {cache_bytes / 1e6:,.0f} MB, an eighth of what is free.")
        capacity = self.capacity(model, dtype, cache_bytes)
        tile_tokens = min(self.processor.max_tile_tokens, settings.max_seq_len or model.context_length)
        output_bytes = self.processor.max_tiles * tile_tokens * capacity.token_bytes
        # An image's output exists twice while its parts are joined.
        needed = max(cache_bytes, output_bytes) + output_bytes + self.encoder.workspace_bytes(tile_tokens)
        if needed > (most := int(free * _MAX_RESERVED_FRACTION)):
            notify(
                f"The largest images may need {needed / 1e6:,.0f} MB, and only {most / 1e6:,.0f} MB is kept for them;"
                " make them smaller with mm_processor_kwargs."
            )
        return capacity, min(needed, most)


def dry_run_tower(
    checkpoint: Checkpoint, settings: Settings, tensors: Mapping[str, TensorInfo] | None
) -> DryRun[VisionEncoder]:
    """Checks the tower's tensors. `tensors` are those of the whole checkpoint."""
    if (tower := TOWERS.get(model_type := checkpoint.config["model_type"])) is None:
        raise SetupError(f"steadylm has no vision tower for {model_type} models.")
    if tensors is not None:
        tensors = {name: info for name, info in tensors.items() if any(fnmatchcase(name, g) for g in tower.tensors)}

    def build(kernels: Kernels, weights: WeightLoader) -> VisionEncoder:
        return tower.build(BuildContext(checkpoint, kernels, weights, settings.max_seq_len))

    return DryRun(build, tensors, checkpoint.quant_config)


def describe_images(
    checkpoint: Checkpoint, settings: Settings, tensors: Mapping[str, TensorInfo] | None
) -> Iterator[tuple[str, str]]:
    """Yields what `steadylm check` says about images, which is nothing for a model that reads only text."""
    if "vision_config" not in checkpoint.config or pooling_config_of(checkpoint, settings):
        return
    if reason := why_no_images(checkpoint, settings):
        yield "Images", f"refused, because {reason}"
        return
    try:
        processor, dry_run = load_image_processor(checkpoint, settings), dry_run_tower(checkpoint, settings, tensors)
    except SetupError as error:
        yield "Images", f"refused. {error}"
        return
    assert processor is not None
    most = processor.max_tiles * processor.max_tile_tokens
    tower = f"the vision tower has {dry_run.weight_counts.total():,} weights in matrices"
    yield "Images", f"up to {most:,} tokens each; {tower}, from tensors that the language model passes over"


def load_vision(
    checkpoint: Checkpoint,
    settings: Settings,
    model: Model,
    kernels: Kernels,
    tp_group: TPGroup,
    capacity: Capacity | None,
    progress: Callable[[str], None],
) -> Vision | None:
    """Call it once the language model is loaded. With a `capacity`, it does as the engine that planned that did."""
    if isinstance(model, PoolingModel) or (capacity and not capacity.vision):
        return None
    # An update replaces only the weights. The processor remains the one with which the frontend lays out images.
    served = Checkpoint.open(Path(settings.model)) if settings.weights_update_dir else checkpoint
    if why_no_images(served, settings):
        return None
    try:
        processor = load_image_processor(served, settings)
        dry_run = dry_run_tower(checkpoint, settings, read_headers(checkpoint.weight_files()))
        if not capacity:
            free = tp_group.all_reduce_min(kernels, kernels.platform.free_memory())
            _check_fits(dry_run.held_bytes(kernels.platform), free, 1 if kernels.platform.is_gpu else settings.dp_size)
    except SetupError as error:
        if capacity:
            raise
        progress(f"Serving text only. {error}")
        return None
    assert processor is not None
    if tp_group.rank > 0:
        return Vision(dry_run.built, processor)
    encoder = dry_run.load(kernels, "Loading the vision tower", progress)
    for _ in encoder.warm_up():
        pass
    return Vision(encoder, processor)


def _check_fits(tower_bytes: int, free: int, num_engines: int) -> None:
    if (needed := num_engines * tower_bytes + _MIN_SPARE_BYTES) > free:
        raise SetupError(
            f"Images need {needed / 1e6:,.0f} MB more, with room for the KV cache, and {free / 1e6:,.0f} MB is free."
        )
