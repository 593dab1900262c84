"""Checks whether a checkpoint can be served, without loading or fetching a weight. This is `steadylm check`.

It runs as a child process because it imports torch. It receives one `LoadEngine` message and prints its findings.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch

from steadylm.checkpoint.checkpoint import INDEX_FILE, Checkpoint, TensorInfo, read_headers
from steadylm.checkpoint.hub import fetch_remote_headers, needs_download, open_checkpoint, open_draft
from steadylm.checkpoint.model_types import is_native
from steadylm.checkpoint.pooling import pooling_config_of
from steadylm.checkpoint.tensor_parallel import check_tp_size, describe_gpus_needed
from steadylm.config.settings import DEFAULT_REVISION, Settings
from steadylm.engine.builder import EngineBuilder, dry_run_draft, held_bytes
from steadylm.engine.devices import choose_kernels, cpu_fallback_notice
from steadylm.engine.messages import CODEC, LoadEngine
from steadylm.engine.vision import describe_images
from steadylm.models.loader import NAME_ONLY
from steadylm.runner.memory_plan import StateSize, check_weights_fit
from steadylm.runner.recurrent_state import state_bytes
from steadylm.system.errors import SetupError
from steadylm.system.process import parent_channel

_KINDS_SHOWN = 4


def check_checkpoint(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields (label, fact) pairs. Raises the `SetupError` that `steadylm serve` would end with, if there is one."""
    checkpoint = open_checkpoint(settings.model, weights=False, revision=settings.revision)
    yield "Type", checkpoint.config["model_type"]
    if pooling := pooling_config_of(checkpoint, settings):
        pooling.check_has_api()
        yield "Task", f"{pooling.describe()}, for inputs of up to {pooling.max_seq_len:,} tokens"
    check_tp_size(checkpoint, settings)
    if settings.device != "cpu" and 0 < (gpus := torch.cuda.device_count()) < settings.dp_size * settings.tp_size:
        raise SetupError(f"{describe_gpus_needed(settings)}, and torch finds {gpus}.")
    tensors, extent = _known_tensors(checkpoint, settings.model, settings.revision)
    if not is_native(checkpoint.config) and (not tensors or NAME_ONLY in tensors.values()):
        yield "Checked", "the type only, as the transformers fallback needs the shards' headers"
        return
    yield "Checked", extent
    dry_run = EngineBuilder.dry_run(checkpoint, settings, tensors)
    if tensors is not None:
        yield "Tensors", f"{len(tensors) - len(dry_run.skipped):,} of {len(tensors):,} are used, and none is lacking"
    if dry_run.skipped:
        yield "Passed over", _summarize_patterns(dry_run.skipped.values())
    yield from describe_images(checkpoint, settings, tensors)
    counts = {str(kind).removeprefix("torch."): count for kind, count in dry_run.weight_counts.items()}
    if tensors is None and checkpoint.quant_config:
        yield "Weights", f"{sum(counts.values()):,} in matrices; only the tensors can tell which are quantized"
        return
    yield "Weights", ", ".join(f"{count:,} in {kind}" for kind, count in counts.items())
    draft = None
    if draft_checkpoint := open_draft(checkpoint, settings, weights=False):
        tensors, extent = _known_tensors(draft_checkpoint, str(settings.speculative_model))
        yield "Draft model", extent
        draft = dry_run_draft(draft_checkpoint, settings, tensors)
    if notice := cpu_fallback_notice(settings):
        yield "Device", notice
    kernels = choose_kernels(checkpoint, settings)
    needed = held_bytes([dry_run, draft], kernels)
    yield (
        "Memory",
        f"{needed / 1e6:,.0f} MB for the weights, on the {'GPU' if kernels.platform.is_gpu else 'CPU'}",
    )
    models = [dry_run.built.model, *([draft.built] if draft else [])]
    if state := sum(state_bytes(model.kv_cache_specs) for model in models):
        yield "State", f"{state / 1e6:,.1f} MB of recurrent state for each batch slot, from the KV cache's memory"
        needed += StateSize(state).total_bytes(max_batch_size=1)
    if kernels.platform.is_gpu:
        check_weights_fit(needed, kernels.platform.free_memory() * settings.tp_size)
    else:
        check_weights_fit(needed * settings.dp_size, kernels.platform.free_memory())


def _known_tensors(
    checkpoint: Checkpoint, model: str, revision: str = DEFAULT_REVISION
) -> tuple[Mapping[str, TensorInfo] | None, str]:
    """Returns the tensors from the best available source, and a description of that source."""
    if needs_download(model, revision) and (headers := fetch_remote_headers(model, revision)):
        return headers, "names, shapes and types, from the headers on the hub"
    index = checkpoint.weight_map()
    if any((checkpoint.folder / name).exists() for name in checkpoint.weight_file_names()):
        return read_headers(checkpoint.weight_files()), "names, shapes and types, from the files' headers"
    if index:
        return dict.fromkeys(index, NAME_ONLY), f"names only, from {INDEX_FILE}, as no shard is at hand"
    return None, "config.json only, as no safetensors file or index is at hand"


def _summarize_patterns(patterns: Iterable[str]) -> str:
    kinds = Counter(patterns).most_common()
    shown = [f"{kind} ({count:,})" for kind, count in kinds[:_KINDS_SHOWN]]
    return ", ".join(shown) + (f" and {len(kinds) - len(shown)} more" if kinds[_KINDS_SHOWN:] else "")


def main() -> None:
    (load,) = parent_channel(CODEC).receive()
    assert isinstance(load, LoadEngine)
    try:
        for label, fact in check_checkpoint(load.settings):
            print(f"{label:11}  {fact}", flush=True)
    except SetupError as error:
        sys.exit(f"steadylm: {error}")


if __name__ == "__main__":
    main()
