"""The depthwise causal convolution.

Layout: activations are [tokens, channels]. A batch slot's state is a ring, [ring size, channels], in which a token's
input lies at its position modulo the ring's size. A work item is a run of one sequence's channels.

Reduction order: onto the bias, from the oldest token to the newest.
"""

from steadylm.kernels.cpu.simd import LANES, Floats, Ints, at, compiled, fma, load, silu, splat, store
from steadylm.kernels.cpu.thread_pool import ThreadPool, work_item

Sequences = tuple[Ints, Ints, Ints]
"""The `positions`, `query_starts` and `batch_slots` of `AttentionMetadata`."""

_CHANNELS_PER_ITEM = 512  # their weights and their ring stay in the L1 cache


@work_item
def _causal_conv(
    item: int,
    x: Floats,
    gates: tuple[Floats, Floats],
    weight: Floats,
    bias: Floats,
    has_silu: bool,
    sequences: Sequences,
    state: Floats,
    ring_size: int,
    out: Floats,
) -> None:
    (positions, query_starts, batch_slots), (input_gates, output_gates) = sequences, gates
    width, channels = weight.shape
    sequence, run = divmod(item, -(-channels // _CHANNELS_PER_ITEM))
    first, end = run * _CHANNELS_PER_ITEM, min((run + 1) * _CHANNELS_PER_ITEM, channels)
    batch_slot, weights = batch_slots[sequence], at(weight, (0, 0))
    for token in range(query_starts[sequence], query_starts[sequence + 1]):
        if positions[token] == 0:  # the ring's other rows stand for the positions before it
            for row in range(1, ring_size):
                for i in range(first, end, LANES):
                    store(at(state, (batch_slot, row * channels)), i, end, splat(0.0))
        newest, oldest = positions[token] % ring_size, (positions[token] + 1 - width) % ring_size
        for i in range(first, end, LANES):
            value = load(at(x, (token, 0)), i, end, 0.0)
            if len(input_gates):
                value = value * load(at(input_gates, (token, 0)), i, end, 0.0)
            store(at(state, (batch_slot, newest * channels)), i, end, value)
        for i in range(first, end, LANES):
            total, row = load(at(bias, (0,)), i, end, 0.0) if len(bias) else splat(0.0), oldest
            for tap in range(width):
                value = load(at(state, (batch_slot, row * channels)), i, end, 0.0)
                total = fma(load(weights, tap * channels + i, tap * channels + end, 0.0), value, total)
                row = row + 1 if row + 1 < ring_size else 0
            if has_silu:
                total = silu(total)
            if len(output_gates):
                total = total * load(at(output_gates, (token, 0)), i, end, 0.0)
            store(at(out, (token, 0)), i, end, total)


@compiled
def causal_conv(
    pool: ThreadPool,
    x: Floats,
    gates: tuple[Floats, Floats],
    weight: Floats,
    bias: Floats,
    has_silu: bool,
    sequences: Sequences,
    state: Floats,
    ring_size: int,
    out: Floats,
) -> None:
    """Absent gates and an absent bias are empty arrays."""
    items = len(sequences[2]) * -(-weight.shape[1] // _CHANNELS_PER_ITEM)
    _causal_conv(pool, items, (x, gates, weight, bias, has_silu, sequences, state, ring_size, out))
