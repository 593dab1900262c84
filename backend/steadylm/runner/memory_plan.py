"""Decides what fits in memory: the weights before loading, and the KV cache and the step size after it."""

import bisect
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from steadylm.config.settings import Settings
from steadylm.kernels.platform import Platform
from steadylm.models.interface import Model
from steadylm.models.pooling import PoolingModel
from steadylm.scheduler.capacity import AttentionCost, Capacity
from steadylm.scheduler.kv_cache.spec import FULL_ATTENTION, KVCacheGroup, KVCacheSpec
from steadylm.scheduler.snapshot_planner import short_interval
from steadylm.system.errors import SetupError
from steadylm.system.host import allowed_cores, available_memory_bytes, resident_bytes

_RESERVED_BYTES = 256 * 2**20
"""Memory that is kept free for the compiler, for activations and for the growth of the other processes."""
_MAX_PREFILL_WHILE_DECODING = 320
"""Larger chunks gain no throughput on a CPU. Much smaller ones let streams end while prompts queue behind them."""
_MIN_POOL_TOKENS = 256
_SLOW_CORE_FLOPS = 20e9
_MAX_STATE_FRACTION = 0.5
"""Of the KV cache's budget. Batch slots beyond this would leave too few blocks for their sequences."""
_SNAPSHOTS_PER_SEQUENCE = 3
"""Typically one where its prompt forks, one at the end of its prompt, and one near the end of its output."""


class StateSize(NamedTuple):
    """The recurrent state of one sequence."""

    live_bytes: int = 0
    """In its batch slot: on all ranks together, and with that of a draft model."""
    snapshot_blocks: int = 0

    def total_bytes(self, max_batch_size: int) -> int:
        return (max_batch_size + 1) * self.live_bytes  # the padding slot has a state too


NO_STATE = StateSize()


def check_weights_fit(weights_bytes: int, free: int) -> None:
    if (needed := weights_bytes + _RESERVED_BYTES) > free:
        raise SetupError(
            f"The model needs {_megabytes(needed)} of memory and {_megabytes(free)} is available;"
            " free some, raise the container's limit or choose a smaller model."
        )


def drafting_concurrency(settings: Settings, platform: Platform) -> int:
    return min(
        settings.speculative_max_concurrency or platform.default_speculative_max_concurrency, settings.max_batch_size
    )


def fit_batch_size(settings: Settings, platform: Platform, state: StateSize, free: int) -> int:
    """Lowers `max_batch_size` to the number of batch slots whose recurrent state the KV cache's budget can spare."""
    if not state.live_bytes:
        return settings.max_batch_size
    num_states = int(_kv_cache_budget(settings, platform, free) * _MAX_STATE_FRACTION) // state.live_bytes
    return min(max(num_states - 1, 1), settings.max_batch_size)


def profiling_capacity(
    settings: Settings, model: Model, platform: Platform, groups: tuple[KVCacheGroup, ...] = (FULL_ATTENTION,)
) -> Capacity:
    """The largest batch and step that the settings allow, with one block on the device and at most one on the CPU."""
    context, block_size = _max_seq_len(settings, model), settings.kv_cache_tokens_per_block
    max_num_tokens = settings.max_num_tokens or platform.default_max_num_tokens
    num_cpu_blocks = min(settings.kv_cache_host_cache_size, 1)
    return Capacity(settings.max_batch_size, max_num_tokens, context, 1, block_size, num_cpu_blocks, groups=groups)


def plan_capacity(
    settings: Settings,
    model: Model,
    platform: Platform,
    block_bytes: int,
    free: int,
    notify: Callable[[str], None] = lambda notice: None,
    draft_block_bytes: int = 0,
    groups: tuple[KVCacheGroup, ...] = (FULL_ATTENTION,),
    state: StateSize = NO_STATE,
) -> Capacity:
    """Plans the largest KV cache that fits `free` bytes and that the settings can use, and the largest safe step.

    The batch slots' recurrent state is paid from the KV cache's budget, before any block.
    """
    block_size, context = settings.kv_cache_tokens_per_block, _max_seq_len(settings, model)
    if context < (settings.max_seq_len or 0):
        notify(f"max_seq_len is lowered from {settings.max_seq_len:,} to the model's context, {context:,} tokens.")

    cpu_block_bytes, block_bytes = block_bytes, block_bytes + draft_block_bytes
    batch_size = fit_batch_size(settings, platform, state, free)
    # Tokens are counted as if every layer kept them.
    sequence_blocks = -(-context // block_size) * len(groups) + _SNAPSHOTS_PER_SEQUENCE * state.snapshot_blocks
    wanted_blocks = batch_size * sequence_blocks
    if settings.kv_cache_max_tokens is not None:
        wanted_blocks = min(wanted_blocks, settings.kv_cache_max_tokens // block_size * len(groups))

    spare_bytes, state_bytes = _spare_bytes(settings, free), state.total_bytes(batch_size)
    pool_bytes = max(_kv_cache_budget(settings, platform, free) - state_bytes, 0)
    num_blocks = min(wanted_blocks, pool_bytes // block_bytes)
    step_tokens = settings.max_num_tokens or platform.default_max_num_tokens
    capacity = Capacity(
        batch_size, step_tokens, context, num_blocks, block_size, groups=groups, snapshot_blocks=state.snapshot_blocks
    ).fit_max_seq_len()
    if num_blocks < wanted_blocks and capacity.kv_cache_tokens < _MIN_POOL_TOKENS:
        beside = f" beside {_megabytes(state_bytes)} of recurrent state" if state_bytes else ""
        raise SetupError(
            f"Only {_megabytes(pool_bytes)} is left for the KV cache{beside}, too little for {_MIN_POOL_TOKENS} tokens;"
            " free some, or raise the container's limit or kv_cache_config.free_gpu_memory_fraction."
        )
    for notice in _state_notices(settings, capacity, state):
        notify(notice)
    cache_bytes = num_blocks * block_bytes + state_bytes
    left_bytes = spare_bytes - cache_bytes
    if platform.is_gpu:  # profiling has already subtracted the activations from `free`
        host_bytes = _host_cache_bytes(settings, available_memory_bytes(), notify)
    else:
        if cache_bytes > spare_bytes * platform.default_kv_cache_fraction:
            notify(
                f"On a CPU, free_gpu_memory_fraction {settings.kv_cache_free_gpu_memory_fraction} lets the KV cache"
                f" grow to {_megabytes(cache_bytes)} of the {_megabytes(free)} that the whole machine has free;"
                " lower it if other programs need memory."
            )
        host_bytes = _host_cache_bytes(settings, left_bytes, notify)
        step_tokens = _safe_max_num_tokens(
            settings, model, platform, capacity.max_seq_len, left_bytes - host_bytes, notify
        )
    # A step above the default means that the operator has chosen throughput.
    limits_prefill = not platform.is_gpu and step_tokens <= platform.default_max_num_tokens
    return replace(
        capacity,
        max_num_tokens=step_tokens,
        num_cpu_blocks=host_bytes // cpu_block_bytes,
        max_prefill_while_decoding=_MAX_PREFILL_WHILE_DECODING if limits_prefill else None,
        attention_costs=attention_costs(model, context, settings.tp_size),
    )


def plan_encoder_capacity(
    settings: Settings, model: Model, platform: Platform, notify: Callable[[str], None] = lambda notice: None
) -> Capacity:
    """An encoder has no KV cache. It cannot chunk an input, so a step must have room for the longest."""
    context, step_tokens = _max_seq_len(settings, model), settings.max_num_tokens or platform.default_max_num_tokens
    if not platform.is_gpu:
        spare_bytes = int(_spare_bytes(settings, platform.free_memory()) * (settings.memory_share or 1))
        step_tokens = _safe_max_num_tokens(settings, model, platform, context, spare_bytes // settings.dp_size, notify)
    if settings.max_num_tokens and step_tokens < context:
        notify(f"max_num_tokens is raised to max_seq_len, {context:,}, because an encoder cannot chunk an input.")
    block_size = settings.kv_cache_tokens_per_block
    return Capacity(settings.max_batch_size, max(step_tokens, context), context, 0, block_size, groups=())


def _state_notices(settings: Settings, capacity: Capacity, state: StateSize) -> Iterator[str]:
    if not state.live_bytes:
        return
    batch_size, each = capacity.max_batch_size, state.live_bytes / settings.attention_dp_size
    if batch_size < settings.max_batch_size:
        yield (
            f"max_batch_size is lowered from {settings.max_batch_size:,} to {batch_size:,}, so that the recurrent state"
            " takes no more than half of the KV cache's memory."
        )
    yield (
        f"Recurrent state takes {each / 1e6:,.1f} MB for each batch slot, and up to"
        f" {_megabytes(state.total_bytes(batch_size))} in all"
    )
    if (
        state.snapshot_blocks
        and capacity.blocks_needed(short_interval(capacity)) + state.snapshot_blocks >= capacity.num_blocks
    ):
        yield (
            f"No prefix can be reused: a snapshot of the recurrent state needs {state.snapshot_blocks:,} blocks, and"
            f" the KV cache has {capacity.num_blocks:,}. Raise kv_cache_config.max_tokens, or free some memory."
        )


def _kv_cache_budget(settings: Settings, platform: Platform, free: int) -> int:
    fraction = settings.kv_cache_free_gpu_memory_fraction or platform.default_kv_cache_fraction
    return int(_spare_bytes(settings, free) * fraction * (settings.memory_share or 1))


def _spare_bytes(settings: Settings, free: int) -> int:
    return max(free - _RESERVED_BYTES - settings.reserved_memory_bytes, 0)


def _max_seq_len(settings: Settings, model: Model) -> int:
    return min(settings.max_seq_len or model.context_length, model.context_length)


def _host_cache_bytes(settings: Settings, free: int, notify: Callable[[str], None]) -> int:
    asked, most = settings.kv_cache_host_cache_size * settings.kv_cache_enable_block_reuse, free // 2
    if asked > most:
        notify(f"host_cache_size is lowered from {_megabytes(asked)} to {_megabytes(most)}, half of what is free.")
    return min(asked, most)


def _safe_max_num_tokens(
    settings: Settings, model: Model, platform: Platform, context: int, spare_bytes: int, notify: Callable[[str], None]
) -> int:
    """Lowers `max_num_tokens` on a CPU, where a value meant for GPUs would exhaust memory or look like a stall.

    The result is never below the default, whose activations are part of `_RESERVED_BYTES`.
    """
    default = platform.default_max_num_tokens
    asked = settings.max_num_tokens or default
    allowed_bytes = spare_bytes + step_bytes(model, default, Settings.max_batch_size)
    draft_len = settings.speculative_max_draft_len if settings.speculative_decoding_type else 0
    num_samples = max(settings.max_batch_size, drafting_concurrency(settings, platform) * (1 + draft_len))
    copies = settings.tp_size * settings.attention_dp_size  # every rank has every rank's tokens
    fitting = bisect.bisect_right(
        range(1, asked + 1), allowed_bytes, key=lambda tokens: copies * step_bytes(model, tokens, num_samples)
    )
    flops = _SLOW_CORE_FLOPS * (settings.threads or allowed_cores()) * settings.stall_timeout_s
    stalling = int(flops / token_flops(model, context) / settings.attention_dp_size)
    limit, danger = min(
        (fitting, "need more memory than the KV cache leaves"),
        (stalling // 2, "outlast stall_timeout_s on this CPU"),
    )
    tokens = min(asked, max(limit, default))
    if tokens < asked:
        notify(f"max_num_tokens is lowered from {asked:,} to {tokens:,}: a larger step might {danger}.")
    if tokens > stalling:
        notify(
            f"On this CPU, a step of {tokens:,} tokens late in a long prompt might outlast stall_timeout_s, and be"
            f" taken for a fault; raise that, lower max_seq_len, or set max_num_tokens to {max(stalling, 1):,}."
        )
    return tokens


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def first_engine_memory_budget(free: int, count: int, ranks: int) -> int:
    """Returns each data-parallel engine's share of the host's free bytes. Only this engine has loaded its model yet."""
    others = (count - 1) * ranks * resident_bytes(os.getpid())
    if others > free:
        raise SetupError(
            f"The other {count - 1} engines need {others / 1e6:,.0f} MB of memory and {free / 1e6:,.0f} MB is"
            " available; lower dp_size, or use tp_size, whose ranks share one model."
        )
    return (free - others) // count


_LOGIT_COPIES = 3
_MLP_MATRICES = 3


def count_active_weights(model: Model) -> int:
    """Estimates the weights that one token reads, counting only its own experts. A small step's time follows this."""
    return sum(_layer_weights(model, spec) for spec in model.kv_cache_specs) + model.hidden_size * model.vocab_size


def token_flops(model: Model, context: int) -> int:
    """Estimates the FLOPs of one token at the end of the context."""
    return sum(
        2 * _layer_weights(model, spec) + _flops_per_position(spec) * spec.attended_tokens(context)
        for spec in model.kv_cache_specs
    )


def attention_costs(model: Model, context: int, tp_size: int = 1) -> tuple[AttentionCost, ...]:
    """Compares attention with the matmuls, of which each rank computes only its shard."""
    by_window = Counter[int]()
    for spec in model.kv_cache_specs:
        by_window[spec.attended_tokens(context)] += _flops_per_position(spec)
    matmul_flops = token_flops(model, context=0) / tp_size
    return tuple(AttentionCost(window, flops / matmul_flops) for window, flops in by_window.items())


def step_bytes(model: Model, tokens: int, max_samples: int) -> int:
    """Estimates a step's memory: one layer's activations, as much again for smaller steps' buffers, and logits."""
    width, (inner_size, count) = model.hidden_size, model.mlp_shape
    features = (
        3 * width + max(spec.activation_features for spec in model.kv_cache_specs) + count * (3 * inner_size + width)
    )
    logits = 0 if isinstance(model, PoolingModel) else min(tokens, max_samples) * _LOGIT_COPIES * model.vocab_size
    return (2 * tokens * features + logits) * torch.float32.itemsize


def _flops_per_position(spec: KVCacheSpec) -> int:
    return 4 * spec.num_heads * spec.head_size  # a multiplication and an addition, for keys and for values


def _layer_weights(model: Model, spec: KVCacheSpec) -> int:
    mlp_weights = _MLP_MATRICES * model.mlp_shape.num_active * model.mlp_shape.intermediate_size * model.hidden_size
    return spec.projection_weights(model.hidden_size) + mlp_weights
