"""Batch-invariant CPU kernels, which numba compiles for the processor that they run on.

Each output element has one reduction order, which depends only on the model's sizes and the token's position.
`backend.py` implements `Kernels`. Start there, then read `simd.py` and `thread_pool.py`, which every kernel uses.
"""
