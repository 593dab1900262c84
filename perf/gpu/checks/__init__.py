"""The parts that `scripts/gpu-check` runs. `stages.py` groups them into stages."""
