"""How much fits: the check before loading, and the size of the KV pool after it."""

import torch

from steadylm.core.checkpoint import Checkpoint
from steadylm.core.errors import SetupError
from steadylm.core.host import available_memory_bytes
from steadylm.core.settings import Settings
from steadylm.models.llama import Llama
from steadylm.scheduling.scheduler import Capacity

_WORKING_BYTES = 256 * 2**20
"""Kept back for the compiler, activations and the other processes' growth."""
_DEFAULT_POOL_FRACTION = {"cpu": 0.5, "cuda": 0.9}  # a CPU's memory is shared with the rest of the machine
_MIN_POOL_TOKENS = 256


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory_bytes()


def check_weights_fit(checkpoint: Checkpoint, free: int) -> None:
    needed = sum(path.stat().st_size for path in checkpoint.weight_files()) + _WORKING_BYTES
    if needed > free:
        raise SetupError(
            f"The model needs {_megabytes(needed)} of memory and {_megabytes(free)} is available;"
            " free some, raise the container's limit or choose a smaller model."
        )


def plan_capacity(settings: Settings, model: Llama, free: int) -> Capacity:
    """The largest pool that the memory allows and the settings can use."""
    block_size = settings.kv_cache_tokens_per_block
    context = settings.max_seq_len or model.context_length
    if context > model.context_length:
        raise SetupError(f"max_seq_len is {context}, but the model's context is {model.context_length} tokens.")

    wanted_blocks = settings.max_batch_size * -(-context // block_size)
    if settings.kv_cache_max_tokens is not None:
        if settings.kv_cache_max_tokens < block_size:
            raise SetupError(f"kv_cache_config.max_tokens must be at least one block, which is {block_size} tokens.")
        wanted_blocks = min(wanted_blocks, settings.kv_cache_max_tokens // block_size)

    fraction = settings.kv_cache_free_gpu_memory_fraction or _DEFAULT_POOL_FRACTION[settings.device]
    pool_bytes = int(max(free - _WORKING_BYTES, 0) * fraction)
    num_blocks = min(wanted_blocks, pool_bytes // block_bytes(model, block_size))
    if num_blocks < wanted_blocks and num_blocks * block_size < _MIN_POOL_TOKENS:
        raise SetupError(
            f"Only {_megabytes(pool_bytes)} is left for the KV cache, too little for {_MIN_POOL_TOKENS} tokens;"
            " free some, or raise the container's limit or kv_cache_config.free_gpu_memory_fraction."
        )
    max_seq_len = min(context, num_blocks * block_size)
    return Capacity(settings.max_batch_size, settings.max_num_tokens, max_seq_len, num_blocks, block_size)


def block_bytes(model: Llama, block_size: int) -> int:
    return 2 * model.num_layers * model.heads.kv * model.heads.size * block_size * torch.float32.itemsize


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
