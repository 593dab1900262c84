"""The throughput of an embedding model, beside sentence-transformers and ONNX Runtime."""
