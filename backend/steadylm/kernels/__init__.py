"""The kernels, behind the `Kernels` protocol in `interface.py`. Nothing here knows of requests or of architectures.

There are three implementations: `reference.py` in plain torch, `cpu/` in numba and `cuda/` in Triton.
"""
