"""What `scripts/gpu-check` runs: the engine alone, on random weights."""
