"""Settings: their table, the sources that they are read from, and compatibility with TensorRT-LLM."""
