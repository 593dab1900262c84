"""From a step plan to sampled tokens: the KV pool, each batch row's state, CUDA graphs, sampling and drafts.
All state is on the device, and only `device` moves data to or from it, or waits for it."""
