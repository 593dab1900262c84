"""The kernels for NVIDIA GPUs, in the Triton language. With TRITON_INTERPRET=1 they run, slowly, on the CPU.
No launch waits for the device or depends on a tensor's values, so any of them can be captured in a CUDA graph."""
