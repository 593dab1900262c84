"""Batch-invariant CPU kernels, which numba compiles for the processor that they run on.

Each output element has one reduction order, which depends only on the model's sizes and the token's position.

A result has the same bits on every processor, and with any number of threads. To keep it so:

- Use only operations that IEEE 754 defines exactly. Take `exp` and `log` from `simd.py`, and never from libm.
- Call `fma` where a fused multiply-add is meant. LLVM fuses and reorders nothing by itself, as fastmath is off.
- Convert a float to an integer only when it is in range. Outside it, x86 and Arm differ.
- Let no finite result depend on a NaN's sign or payload, which also differ.
- Never divide a sum among work items.

`backend.py` implements `Kernels`. Start there, then read `simd.py` and `thread_pool.py`, which every kernel uses.
"""
