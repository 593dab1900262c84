"""Counter-based uniforms: BLAKE2b (RFC 7693) of a 16-byte message, which takes a single compression.

Layout: a thread takes a row, and keeps the hash's 16 words in registers. Nothing is reduced. Of the message's words
only two are not 0: the seed, and the counter, which has the sample in its low half and the position in its high half.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Where each round's permutation puts those two words.
_SEED_PLACES = tl.constexpr((0, 10, 3, 13, 1, 4, 8, 9, 6, 15, 0, 10))
_COUNTER_PLACES = tl.constexpr((1, 8, 13, 3, 9, 14, 2, 5, 12, 6, 1, 8))
_ROWS = 128


@triton.jit
def _mix(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    seed: tl.tensor,
    counter: tl.tensor,
    ROUND: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The RFC's function G. Its halves differ in how far they rotate: by 32 and 24 bits, then by 16 and 63."""
    for half in tl.static_range(2):
        a += b
        if _SEED_PLACES[ROUND] == 2 * STEP + half:
            a += seed
        if _COUNTER_PLACES[ROUND] == 2 * STEP + half:
            a += counter
        d ^= a
        d = (d >> (16 if half else 32)) | (d << (48 if half else 32))
        c += d
        b ^= c
        b = (b >> (63 if half else 24)) | (b << (1 if half else 40))
    return a, b, c, d


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["seeds", "samples", "positions", "out"])
def _uniforms(
    seeds: tl.tensor, samples: tl.tensor, positions: tl.tensor, out: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < count
    seed = tl.load(seeds + rows, mask=inside, other=0).to(tl.uint64)
    sample = tl.load(samples + rows, mask=inside, other=0).to(tl.uint64)
    position = tl.load(positions + rows, mask=inside, other=0).to(tl.uint64)
    counter = sample | (position << 32)

    v8, v9 = tl.full([ROWS], 0x6A09E667F3BCC908, tl.uint64), tl.full([ROWS], 0xBB67AE8584CAA73B, tl.uint64)
    v10, v11 = tl.full([ROWS], 0x3C6EF372FE94F82B, tl.uint64), tl.full([ROWS], 0xA54FF53A5F1D36F1, tl.uint64)
    v4, v5 = tl.full([ROWS], 0x510E527FADE682D1, tl.uint64), tl.full([ROWS], 0x9B05688C2B3E6C1F, tl.uint64)
    v6, v7 = tl.full([ROWS], 0x1F83D9ABFB41BD6B, tl.uint64), tl.full([ROWS], 0x5BE0CD19137E2179, tl.uint64)
    first = v8 ^ 0x01010003  # sequential mode, no key, a digest of 3 bytes
    v0, v1, v2, v3 = first, v9, v10, v11
    v12, v13, v14, v15 = v4 ^ 16, v5, v6 ^ 0xFFFFFFFFFFFFFFFF, v7  # 16 bytes so far, and the last block
    for i in tl.static_range(12):
        v0, v4, v8, v12 = _mix(v0, v4, v8, v12, seed, counter, i, 0)
        v1, v5, v9, v13 = _mix(v1, v5, v9, v13, seed, counter, i, 1)
        v2, v6, v10, v14 = _mix(v2, v6, v10, v14, seed, counter, i, 2)
        v3, v7, v11, v15 = _mix(v3, v7, v11, v15, seed, counter, i, 3)
        v0, v5, v10, v15 = _mix(v0, v5, v10, v15, seed, counter, i, 4)
        v1, v6, v11, v12 = _mix(v1, v6, v11, v12, seed, counter, i, 5)
        v2, v7, v8, v13 = _mix(v2, v7, v8, v13, seed, counter, i, 6)
        v3, v4, v9, v14 = _mix(v3, v4, v9, v14, seed, counter, i, 7)
    digest = (first ^ v0 ^ v8) & 0xFFFFFF
    tl.store(out + rows, digest.to(tl.float32) * (1 / 0x1000000), mask=inside)


def uniforms(seeds: Tensor, samples: Tensor, positions: Tensor) -> Tensor:
    count = len(seeds)
    out = torch.empty(count, dtype=torch.float32, device=seeds.device)
    if count:
        columns = map(Tensor.contiguous, (seeds, samples, positions))
        _uniforms[(triton.cdiv(count, _ROWS),)](*columns, out, count, ROWS=_ROWS, enable_fp_fusion=False)
    return out
