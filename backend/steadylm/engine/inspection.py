"""Whether a checkpoint can be served, without loading or fetching a weight: `python -m steadylm.engine.inspection`.

It reads a `Load` from standard input, and is a process of its own because it imports torch.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch

from steadylm.core.checkpoint import INDEX, SINGLE_FILE, Checkpoint
from steadylm.core.draft import open_draft
from steadylm.core.errors import SetupError
from steadylm.core.families import DEFAULTS
from steadylm.core.headers import Stored, read_headers
from steadylm.core.hub import is_yet_to_fetch, open_checkpoint, remote_headers
from steadylm.core.ranks import check_ranks, gpus_needed
from steadylm.core.settings import Settings
from steadylm.engine.devices import choose_kernels
from steadylm.engine.loading import Loaded
from steadylm.engine.protocol import CODEC, Load
from steadylm.engine.unusable_gpu import cpu_fallback_notice
from steadylm.engine.weighing import held_bytes, survey_draft
from steadylm.models.survey import NAME_ONLY
from steadylm.runner.sizing import check_weights_fit, free_bytes

_KINDS_SHOWN = 4


def inspect(settings: Settings) -> Iterator[tuple[str, str]]:
    """Facts, with their labels, up to the refusal with which `steadylm serve` would end, if any."""
    checkpoint = open_checkpoint(settings.model, weights=False)
    yield "Type", checkpoint.config["model_type"]
    check_ranks(checkpoint, settings)
    if settings.device != "cpu" and 0 < (gpus := torch.cuda.device_count()) < settings.dp_size * settings.tp_size:
        raise SetupError(f"{gpus_needed(settings)}, and torch finds {gpus}.")
    tensors, extent = _known_tensors(checkpoint, settings.model)
    if checkpoint.config["model_type"] not in DEFAULTS and (not tensors or NAME_ONLY in tensors.values()):
        yield "Checked", "the type only, as the general adapter needs the shards' headers"
        return
    yield "Checked", extent
    survey = Loaded.survey(checkpoint, settings, tensors)
    if tensors is not None:
        yield "Tensors", f"{len(tensors) - len(survey.skipped):,} of {len(tensors):,} are used, and none is lacking"
    if survey.skipped:
        yield "Passed over", _kinds(survey.skipped.values())
    counts = {str(kind).removeprefix("torch."): count for kind, count in survey.weights.items()}
    if tensors is None and checkpoint.quantisation:
        yield "Weights", f"{sum(counts.values()):,} in matrices; only the tensors can tell which are quantised"
        return
    yield "Weights", ", ".join(f"{count:,} in {kind}" for kind, count in counts.items())
    draft = None
    if smaller := open_draft(checkpoint, settings, weights=False):
        tensors, extent = _known_tensors(smaller, str(settings.speculative_model))
        yield "Draft model", extent
        draft = survey_draft(smaller, settings, tensors)
    if notice := cpu_fallback_notice(settings):
        yield "Device", notice
    kernels = choose_kernels(checkpoint, settings)
    needed = held_bytes([survey, draft], kernels, settings)
    yield (
        "Memory",
        f"{needed / 1e6:,.0f} MB for the weights, on the {'GPU' if kernels.device.type == 'cuda' else 'CPU'}",
    )
    if kernels.device.type == "cuda":
        check_weights_fit(needed, free_bytes(kernels.device) * settings.tp_size)
    else:
        check_weights_fit(needed * settings.dp_size, free_bytes(kernels.device))


def _known_tensors(checkpoint: Checkpoint, model: str) -> tuple[Mapping[str, Stored] | None, str]:
    """From the best source that there is."""
    if is_yet_to_fetch(model) and (headers := remote_headers(model)):
        return headers, "names, shapes and types, from the headers on the hub"
    index = checkpoint.index()
    if any((checkpoint.folder / name).exists() for name in {SINGLE_FILE, *index.values()}):
        return read_headers(checkpoint.weight_files()), "names, shapes and types, from the files' headers"
    if index:
        return dict.fromkeys(index, NAME_ONLY), f"names only, from {INDEX}, as no shard is at hand"
    return None, "config.json only, as no safetensors file or index is at hand"


def _kinds(patterns: Iterable[str]) -> str:
    kinds = Counter(patterns).most_common()
    shown = [f"{kind} ({count:,})" for kind, count in kinds[:_KINDS_SHOWN]]
    return ", ".join(shown) + (f" and {len(kinds) - len(shown)} more" if kinds[_KINDS_SHOWN:] else "")


def main() -> None:
    load = CODEC.decode(sys.stdin.buffer.read())
    assert isinstance(load, Load)
    try:
        for label, fact in inspect(load.settings):
            print(f"{label:11}  {fact}", flush=True)
    except SetupError as error:
        sys.exit(f"steadylm: {error}")


if __name__ == "__main__":
    main()
