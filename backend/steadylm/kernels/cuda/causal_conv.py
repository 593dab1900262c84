"""The depthwise causal convolution.

Layout: activations are [tokens, channels]. A batch slot's state is a ring, [ring size, channels], in which a token's
input lies at its position modulo the ring's size. A program takes a run of one sequence's channels through its tokens,
a tile at a time. Arithmetic is float32.

Reduction order: onto the bias, from the oldest token to the newest.
"""

import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.language import ceil_div
from steadylm.kernels.interface import AttentionMetadata
from steadylm.kernels.recurrent import CausalConv, ConvGates

_ROWS, _COLUMNS = 16, 64


@triton.jit
def _inputs(
    x: tl.tensor,
    gates: tl.tensor | None,
    token: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
) -> tl.tensor:
    values = tl.load(x + token * X_STRIDE + channel, live, 0.0).to(tl.float32)
    if gates is not None:
        values *= tl.load(gates + token * GATE_STRIDE + channel, live, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize_on_alignment=["positions", "query_starts", "batch_slots"])
def _causal_conv(
    x: tl.tensor,
    input_gates: tl.tensor | None,
    output_gates: tl.tensor | None,
    weight: tl.tensor,
    bias: tl.tensor | None,
    positions: tl.tensor,
    query_starts: tl.tensor,
    batch_slots: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    SILU: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    RING_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """An index counts from the sequence's first token in this step. An input at a negative index is in the ring."""
    sequence, channel = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first_token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    if count == 0:
        return
    start, is_channel = tl.load(positions + first_token).to(tl.int32), channel < CHANNELS
    ring = state + tl.load(batch_slots + sequence) * STATE_STRIDE + channel

    for first in range(0, count, ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        token, live = first_token + index, (index < count) & is_channel
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, is_channel, 0.0)
        for tap in tl.static_range(WIDTH):
            earlier = index + (tap + 1 - WIDTH)
            values = _inputs(
                x, input_gates, first_token + earlier, channel, live & (earlier >= 0), X_STRIDE, GATE_STRIDE
            )
            if first + (tap + 1 - WIDTH) < 0:
                position = start + earlier
                stored = tl.load(ring + position % RING_SIZE * CHANNELS, live & (earlier < 0) & (position >= 0), 0.0)
                values = tl.where(earlier < 0, stored, values)
            total += values * tl.load(weight + tap * CHANNELS + channel, is_channel, 0.0)
        if SILU:
            total = total / (1 + tl.exp(-total))
        if output_gates is not None:
            total *= tl.load(output_gates + token * GATE_STRIDE + channel, live, 0.0).to(tl.float32)
        tl.store(out + token * CHANNELS + channel, total, live)

    tl.debug_barrier()  # other threads may still be reading the ring
    for first in range(tl.maximum(count - RING_SIZE, 0), count, ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        live = (index < count) & is_channel
        values = _inputs(x, input_gates, first_token + index, channel, live, X_STRIDE, GATE_STRIDE)
        tl.store(ring + (start + index) % RING_SIZE * CHANNELS, values, live)


def causal_conv(
    x: Tensor, conv: CausalConv, metadata: AttentionMetadata, state: Tensor, gates: ConvGates | None = None
) -> Tensor:
    (channels, width, _), out = conv.shape, x.new_empty(x.shape)
    assert x.shape[1] == channels
    assert state.shape[1] >= conv.shape.state_elements
    assert not gates or gates.input.stride() == gates.output.stride()
    _causal_conv[len(metadata.batch_slots), ceil_div(channels, _COLUMNS)](
        x,
        *(gates or (None, None)),
        conv.weight,
        conv.bias,
        metadata.positions,
        metadata.query_starts,
        metadata.batch_slots,
        state,
        out,
        conv.silu,
        x.stride(0),
        gates.input.stride(0) if gates else 0,
        state.stride(0),
        channels,
        width,
        conv.shape.ring_size,
        _ROWS,
        _COLUMNS,
        num_warps=4,
        enable_fp_fusion=False,
        maxnreg=255,  # left to guess, ptxas may settle for 40 and spill the rest
    )
    return out
