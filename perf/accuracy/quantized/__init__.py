"""Checkpoints that the quantization libraries write, run in steadylm and in transformers."""
