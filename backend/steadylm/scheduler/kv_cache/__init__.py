"""The host's bookkeeping for the paged KV cache. The tensors are in `runner/kv_cache.py`."""
