"""Architectures and weight loading, written once against the kernel interface."""
