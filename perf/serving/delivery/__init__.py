"""Whether Triton can deliver a GPU's worth of tokens, from a stand-in engine that makes them at a fixed pace."""
