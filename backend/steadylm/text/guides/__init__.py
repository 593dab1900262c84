"""Guided decoding: a client's guide becomes a grammar in `llm`, and a mask for each token in the engine.
Only `matching` and `translation` import llguidance."""
