"""Benchmarks and load generators. They run against a real server on loopback, and are not installed."""
