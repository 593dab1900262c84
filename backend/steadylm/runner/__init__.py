"""From a step plan to sampled tokens: the KV tensors, each batch row's state, and sampling."""
