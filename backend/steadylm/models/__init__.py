"""The model architectures and their weight loading, written once against the kernel interface."""
