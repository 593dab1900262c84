"""How much fits: the check before loading, and the sizes of the KV pool and of a step after it."""

import bisect
from collections.abc import Callable

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.host import allowed_cores, available_memory_bytes
from steadylm.core.settings import Settings
from steadylm.models.llama import Llama
from steadylm.scheduling.scheduler import Capacity

_WORKING_BYTES = 256 * 2**20
"""Kept back for the compiler, activations and the other processes' growth."""
_DEFAULT_POOL_FRACTION = {"cpu": 0.5, "cuda": 0.9}  # a CPU's memory is shared with the rest of the machine
_MIN_POOL_TOKENS = 256
_SLOW_CORE_FLOPS = 20e9
_LOGIT_COPIES = 3
_ACTIVATION_WIDTHS = 16
"""What a token has in one layer at once, in multiples of the model's width. The MLP has most of it."""
_LAYER_WEIGHTS = 13
"""A layer's weights, in squares of the model's width."""


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory_bytes()


def check_weights_fit(checkpoint: Checkpoint, free: int) -> None:
    needed = sum(path.stat().st_size for path in checkpoint.weight_files()) + _WORKING_BYTES
    if needed > free:
        raise SetupError(
            f"The model needs {_megabytes(needed)} of memory and {_megabytes(free)} is available;"
            " free some, raise the container's limit or choose a smaller model."
        )


def plan_capacity(
    settings: Settings, model: Llama, free: int, notify: Callable[[str], None] = lambda notice: None
) -> Capacity:
    """The largest pool that the memory allows and the settings can use, and the largest step that is safe beside it."""
    block_size = settings.kv_cache_tokens_per_block
    context = settings.max_seq_len or model.context_length
    if context > model.context_length:
        notify(f"max_seq_len is lowered from {context:,} to the model's context, {model.context_length:,} tokens.")
        context = model.context_length

    wanted_blocks = settings.max_batch_size * -(-context // block_size)
    if settings.kv_cache_max_tokens is not None:
        wanted_blocks = min(wanted_blocks, settings.kv_cache_max_tokens // block_size)

    fraction = settings.kv_cache_free_gpu_memory_fraction or _DEFAULT_POOL_FRACTION[settings.device]
    spare_bytes = max(free - _WORKING_BYTES, 0)
    pool_bytes = int(spare_bytes * fraction)
    num_blocks = min(wanted_blocks, pool_bytes // block_bytes(model, block_size))
    if num_blocks < wanted_blocks and num_blocks * block_size < _MIN_POOL_TOKENS:
        raise SetupError(
            f"Only {_megabytes(pool_bytes)} is left for the KV cache, too little for {_MIN_POOL_TOKENS} tokens;"
            " free some, or raise the container's limit or kv_cache_config.free_gpu_memory_fraction."
        )
    taken_bytes = num_blocks * block_bytes(model, block_size)
    if settings.device == "cpu" and taken_bytes > spare_bytes * _DEFAULT_POOL_FRACTION["cpu"]:
        notify(
            f"On a CPU, free_gpu_memory_fraction {fraction} lets the KV pool grow to {_megabytes(taken_bytes)} of the"
            f" {_megabytes(free)} that the whole machine has free; lower it if other programs need memory."
        )
    max_seq_len = min(context, num_blocks * block_size)
    max_num_tokens = _step_tokens(settings, model, max_seq_len, spare_bytes - taken_bytes, notify)
    return Capacity(settings.max_batch_size, max_num_tokens, max_seq_len, num_blocks, block_size)


def _step_tokens(
    settings: Settings, model: Llama, context: int, spare_bytes: int, notify: Callable[[str], None]
) -> int:
    """With a value meant for eight GPUs, one long prompt would exhaust the memory, or have its step taken for a stall.

    The default always stands, and its memory is among `_WORKING_BYTES`.
    """
    asked, default = settings.max_num_tokens, Settings()
    allowed_bytes = spare_bytes + _step_bytes(model, default.max_num_tokens, default.max_batch_size)
    fitting = bisect.bisect_right(
        range(1, asked + 1), allowed_bytes, key=lambda tokens: _step_bytes(model, tokens, settings.max_batch_size)
    )
    limits = [(fitting, "need more memory than the KV pool leaves")]
    if settings.device == "cpu":
        flops = _SLOW_CORE_FLOPS * (settings.threads or allowed_cores()) * settings.stall_timeout_s / 2
        limits.append((int(flops / _token_flops(model, context)), "outlast stall_timeout_s on this CPU"))
    limit, danger = min(limits)
    tokens = min(asked, max(limit, default.max_num_tokens))
    if tokens < asked:
        notify(f"max_num_tokens is lowered from {asked:,} to {tokens:,}: a larger step might {danger}.")
    return tokens


def _step_bytes(model: Llama, tokens: int, max_batch_size: int) -> int:
    activations = tokens * _ACTIVATION_WIDTHS * model.heads.query * model.heads.size
    logits = min(tokens, max_batch_size) * _LOGIT_COPIES * model.vocab_size
    return (activations + logits) * torch.float32.itemsize


def _token_flops(model: Llama, context: int) -> int:
    """For a token at the end of the context."""
    width = model.heads.query * model.heads.size
    return 2 * model.num_layers * width * (_LAYER_WEIGHTS * width + 2 * context)


def block_bytes(model: Llama, block_size: int) -> int:
    return 2 * model.num_layers * model.heads.kv * model.heads.size * block_size * torch.float32.itemsize


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
