"""The scan of the gated delta rule and of Mamba 2, which `kernels.recurrent.ScanShape` defines.

It has three launches. `_prepare_scan` makes each token's record. `_scan` takes the matrices through the pending records
and the new ones. `_store_pending` puts the records that may still be rejected into the ring. Arithmetic is float32.

Layout: the matrices are stored transposed, as [value features, key size]. A value feature's vector depends on no other,
so a program of one warp keeps a few of them in registers while it passes over a sequence's tokens. A prompt's tokens
are not computed in parallel, because that form of the scan rounds differently from decoding.

Reduction order: a tree over the key size, which that size and the tile fix. Every step has the same tile. In
deterministic mode the tree is pairwise, so that a head has the same bits in any rank's shard.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steadylm.kernels.cuda.elementwise import TILE, program_rows
from steadylm.kernels.cuda.language import ceil_div, padded, row_sums
from steadylm.kernels.interface import AttentionMetadata
from steadylm.kernels.recurrent import L2_NORM_EPS, GatedDeltaRule, Mamba2Scan, ScanShape
from steadylm.system import portable_math

_SCAN_TILE = 1024
"""Elements: 32 registers for each thread of a warp."""
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_METADATA = ["positions", "query_starts", "batch_slots"]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`max(x, 0) + 2 * atanh(y / (2 + y))` with `y = exp(-|x|)`. `log(1 + y)` would lose a small time step's digits."""
    y = tl.exp(-tl.abs(x))
    ratio = y / (2 + y)
    series = tl.full(x.shape, 2 / 15, tl.float32)
    for term in tl.static_range(7):
        series = series * (ratio * ratio) + 2 / (13 - 2 * term)
    return series * ratio + tl.maximum(x, 0.0)


@triton.jit
def _l2_normalized(heads: tl.tensor, PAIRWISE: tl.constexpr) -> tl.tensor:
    return heads * tl.rsqrt(row_sums(heads * heads, PAIRWISE) + _L2_NORM_EPS)


@triton.jit(do_not_specialize=["tokens"])
def _prepare_scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    dt: tl.tensor,
    b: tl.tensor | None,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    query_scale: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    DECAYS: tl.constexpr,
    RATES: tl.constexpr,
    QUERIES: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    PAIRWISE: tl.constexpr,
) -> None:
    """A program takes some tokens of one key head, and of its `GROUP_HEADS` value heads. Mamba 2 has no `b`."""
    token, key_head, column = program_rows(ROWS), tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    record, is_token = records + token * RECORD_SIZE, token < tokens

    feature, live = key_head * KEY_SIZE + column, is_token & (column < KEY_SIZE)
    query = tl.load(queries + token * STRIDE + feature, live, 0.0).to(tl.float32)
    key = tl.load(keys + token * STRIDE + feature, live, 0.0).to(tl.float32)
    if b is not None:
        query, key = _l2_normalized(query, PAIRWISE) * query_scale, _l2_normalized(key, PAIRWISE)
    tl.store(record + feature, key, live)
    tl.store(record + QUERIES + feature, query, live)

    for first in range(0, GROUP_HEADS * VALUE_SIZE, COLUMNS):
        at = key_head * GROUP_HEADS * VALUE_SIZE + first + column
        is_value = is_token & (first + column < GROUP_HEADS * VALUE_SIZE)
        tl.store(record + VALUES + at, tl.load(values + token * STRIDE + at, is_value, 0.0).to(tl.float32), is_value)

    within = tl.arange(0, HEAD_COLUMNS)[None, :]
    head, is_head = key_head * GROUP_HEADS + within, within < GROUP_HEADS
    step = tl.load(dt + token * DT_STRIDE + head, is_token & is_head, 0.0).to(tl.float32)
    step = _softplus(step + tl.load(dt_bias + head, is_head, 0.0))
    step = tl.where(step < dt_min, dt_min, tl.where(step > dt_max, dt_max, step))
    tl.store(record + DECAYS + head, tl.exp(-tl.exp(tl.load(a_log + head, is_head, 0.0)) * step), is_token & is_head)
    rate = step
    if b is not None:
        rate = 1 / (1 + tl.exp(-tl.load(b + token * B_STRIDE + head, is_token & is_head, 0.0).to(tl.float32)))
    tl.store(record + RATES + head, rate, is_token & is_head)


@triton.jit
def _committed(marker: tl.tensor, start: tl.tensor, MAX_REWIND: tl.constexpr) -> tl.tensor:
    """Returns how many tokens the stored matrices hold, for a step that starts at the position `start`."""
    committed = start
    if MAX_REWIND > 0:
        stored = tl.minimum(tl.maximum(tl.load(marker, start > 0, 0.0).to(tl.int32), 0), MAX_REWIND)
        committed = tl.maximum(start - (start + MAX_REWIND + 1 - stored) % (MAX_REWIND + 1), 0)
    return committed


@triton.jit(do_not_specialize_on_alignment=_METADATA)
def _scan(
    records: tl.tensor,
    skip: tl.tensor | None,
    positions: tl.tensor,
    query_starts: tl.tensor,
    batch_slots: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    STATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    MAX_REWIND: tl.constexpr,
    VALUES: tl.constexpr,
    DECAYS: tl.constexpr,
    RATES: tl.constexpr,
    QUERIES: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    RING_START: tl.constexpr,
    MARKER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRWISE: tl.constexpr,
) -> None:
    """A row of the tile is a value feature. `skip` is Mamba 2's D. Without it, the update is the delta rule's."""
    GROUP_FEATURES: tl.constexpr = VALUE_HEADS // KEY_HEADS * VALUE_SIZE
    sequence, key_head = tl.program_id(0), tl.program_id(1)
    first_token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    if count == 0:
        return
    start, row = tl.load(positions + first_token).to(tl.int32), state + tl.load(batch_slots + sequence) * STATE_STRIDE
    end, committed = start + count, _committed(row + MARKER, start, MAX_REWIND)

    within, column = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    feature, is_feature, is_column = key_head * GROUP_FEATURES + within, within < GROUP_FEATURES, column < KEY_SIZE
    head, key_feature = feature // VALUE_SIZE, key_head * KEY_SIZE + column
    stored, live = row + feature * KEY_SIZE + column, is_feature & is_column
    matrix = tl.load(stored, live & (committed > 0), 0.0)
    tl.debug_barrier()  # several threads may read an element that one of them overwrites

    for position in range(committed, end):
        token = first_token + (position - start)
        record = records + token * RECORD_SIZE
        query = tl.load(record + QUERIES + key_feature, is_column & (position >= start), 0.0)
        if MAX_REWIND > 0:
            record = tl.where(position < start, row + RING_START + position % MAX_REWIND * QUERIES, record)
        key, value = tl.load(record + key_feature, is_column, 0.0), tl.load(record + VALUES + feature, is_feature, 0.0)
        rate = tl.load(record + RATES + head, is_feature, 0.0)
        matrix *= tl.load(record + DECAYS + head, is_feature, 0.0)
        update = value
        if skip is None:
            update -= row_sums(matrix * key, PAIRWISE)
        matrix += key * (update * rate)
        result = row_sums(matrix * query, PAIRWISE)
        if skip is not None:
            result += tl.load(skip + head, is_feature, 0.0) * value
        tl.store(out + token * (VALUE_HEADS * VALUE_SIZE) + feature, result, is_feature & (position >= start))
        if position + 1 == end - MAX_REWIND:
            tl.store(stored, matrix, live)


@triton.jit(do_not_specialize_on_alignment=_METADATA)
def _store_pending(
    records: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    batch_slots: tl.tensor,
    state: tl.tensor,
    STATE_STRIDE: tl.constexpr,
    MAX_REWIND: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    USED: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    RING_START: tl.constexpr,
    MARKER: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program copies a run of the first `USED` elements of each of a sequence's last records."""
    sequence, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first_token = tl.load(query_starts + sequence)
    count = (tl.load(query_starts + sequence + 1) - first_token).to(tl.int32)
    if count == 0:
        return
    start, row = tl.load(positions + first_token).to(tl.int32), state + tl.load(batch_slots + sequence) * STATE_STRIDE
    for index in range(tl.maximum(count - MAX_REWIND, 0), count):
        record = tl.load(records + (first_token + index) * RECORD_SIZE + column, column < USED)
        tl.store(row + RING_START + (start + index) % MAX_REWIND * ENTRY_SIZE + column, record, column < USED)
    if tl.program_id(1) == 0:
        committed = tl.maximum(_committed(row + MARKER, start, MAX_REWIND), start + count - MAX_REWIND)
        tl.debug_barrier()  # every thread has read the marker
        tl.store(row + MARKER, (committed % (MAX_REWIND + 1)).to(tl.float32))


def gated_delta_rule(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    rule: GatedDeltaRule,
    metadata: AttentionMetadata,
    state: Tensor,
    deterministic: bool,
) -> Tensor:
    records = _records(rule.split(qkv), a, b, rule, (0.0, math.inf), deterministic)
    return _run_scan(records, None, rule.shape, metadata, state, qkv.dtype, deterministic)


def mamba2_scan(
    xbc: Tensor, dt: Tensor, scan: Mamba2Scan, metadata: AttentionMetadata, state: Tensor, deterministic: bool
) -> Tensor:
    records = _records(scan.split(xbc), dt, None, scan, scan.dt_limit, deterministic)
    return _run_scan(records, scan.d, scan.shape, metadata, state, xbc.dtype, deterministic)


def _records(
    inputs: Sequence[Tensor],
    dt: Tensor,
    b: Tensor | None,
    parameters: GatedDeltaRule | Mamba2Scan,
    dt_limit: tuple[float, float],
    deterministic: bool,
) -> Tensor:
    """`inputs` are the queries, keys and values, which are views of one tensor."""
    shape, tokens = parameters.shape, len(dt)
    records = dt.new_empty(tokens, shape.record.size, dtype=torch.float32)
    group_heads, columns = shape.value_heads // shape.key_heads, padded(shape.key_size)
    rows = ceil_div(TILE, max(columns, padded(group_heads)))
    _prepare_scan[ceil_div(tokens, rows), shape.key_heads](
        *inputs,
        dt,
        b,
        parameters.a_log,
        parameters.dt_bias,
        records,
        tokens,
        portable_math.rsqrt(shape.key_size),
        *map(float, dt_limit),
        inputs[0].stride(0),
        dt.stride(0),
        0 if b is None else b.stride(0),
        shape.key_size,
        shape.value_size,
        group_heads,
        *shape.record,
        rows,
        columns,
        padded(group_heads),
        deterministic,
        num_warps=4,
        enable_fp_fusion=False,
    )
    return records


def _run_scan(
    records: Tensor,
    skip: Tensor | None,
    shape: ScanShape,
    metadata: AttentionMetadata,
    state: Tensor,
    dtype: torch.dtype,
    deterministic: bool,
) -> Tensor:
    assert state.shape[1] >= shape.state_elements
    out, record = records.new_empty(len(records), shape.value_features, dtype=dtype), shape.record
    sequences, count = (metadata.positions, metadata.query_starts, metadata.batch_slots), len(metadata.batch_slots)
    group_features, columns = shape.value_features // shape.key_heads, padded(shape.key_size)
    rows = min(ceil_div(_SCAN_TILE, columns), padded(group_features))
    _scan[count, shape.key_heads, ceil_div(group_features, rows)](
        records,
        skip,
        *sequences,
        state,
        out,
        state.stride(0),
        *shape,
        *record,
        shape.ring_start,
        shape.marker,
        rows,
        columns,
        deterministic,
        num_warps=1,
        enable_fp_fusion=False,
    )
    if shape.max_rewind:
        used = record.rates + shape.value_heads
        _store_pending[count, ceil_div(used, TILE)](
            records,
            *sequences,
            state,
            state.stride(0),
            shape.max_rewind,
            record.queries,
            used,
            record.size,
            shape.ring_start,
            shape.marker,
            TILE,
            num_warps=4,
            enable_fp_fusion=False,
        )
    return out
