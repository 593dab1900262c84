"""Benchmarks of the layers around the engine: Triton, the gateway and the metrics."""
