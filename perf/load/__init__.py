"""Workloads and clients that the benchmarks share."""
