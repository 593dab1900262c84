"""Decides which sequences run in each step, and which KV cache blocks they use.

The package is pure: it uses no torch, threads, clock or I/O. So `tests/simulation` can drive the real code from a seed.
"""
