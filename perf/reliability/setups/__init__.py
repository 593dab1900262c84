"""The set-ups of five people who had trouble with TensorRT-LLM, and what each of them sent."""
