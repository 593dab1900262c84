"""Which tensor parallel (TP) sizes a model supports, judged from its config alone."""

from collections.abc import Iterator

from steadylm.checkpoint.checkpoint import Checkpoint
from steadylm.checkpoint.config_defaults import NATIVE_MODEL_DEFAULTS
from steadylm.config.settings import Settings
from steadylm.system.errors import SetupError, short_repr


def check_tp_size(checkpoint: Checkpoint, settings: Settings) -> None:
    if problem := _tp_problem(checkpoint, settings):
        raise SetupError(problem)


def can_shard_draft(draft: Checkpoint, settings: Settings) -> bool:
    """A draft model that cannot be sharded is replicated on every rank. Under DP attention, it is refused."""
    if settings.enable_attention_dp:
        check_tp_size(draft, settings)
    return not _tp_problem(draft, settings)


def describe_gpus_needed(settings: Settings) -> str:
    """Returns the start of an error, such as "dp_size 2 with tp_size 2 needs 4 GPUs in this machine"."""
    sizes = (f"{name} {size}" for name in ("dp_size", "tp_size") if (size := getattr(settings, name)) > 1)
    return f"{' with '.join(sizes)} needs {settings.dp_size * settings.tp_size} GPUs in this machine"


def tp_notices(checkpoint: Checkpoint, settings: Settings) -> Iterator[str]:
    yield f"Starting {settings.tp_size} ranks"
    is_moe = checkpoint.config.get("num_local_experts") or checkpoint.config.get("n_routed_experts")
    if settings.expert_parallel_size > 1 and not is_moe:
        yield f"Ignoring ep_size {settings.expert_parallel_size}: the model has no experts."


def _tp_problem(checkpoint: Checkpoint, settings: Settings) -> str | None:
    if (size := settings.tp_size) == 1:
        return None
    if (model_type := checkpoint.config["model_type"]) not in NATIVE_MODEL_DEFAULTS:
        return f"tp_size {size} needs one of steadylm's own architectures, not {short_repr(model_type)}; use dp_size."
    if settings.enable_attention_dp or (heads := checkpoint.size("num_attention_heads")) % size == 0:
        return None
    *smaller, largest = (str(divisor) for divisor in range(1, heads + 1) if heads % divisor == 0)
    choices = f"{', '.join(smaller)} or {largest}" if smaller else largest
    return f"tp_size {size} does not divide the model's {heads} attention heads; use {choices}."
