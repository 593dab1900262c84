"""Batch-invariant CPU kernels, compiled by numba for the processor that they run on.
Each output element has one reduction order, fixed by the model's sizes and the token's position alone."""
