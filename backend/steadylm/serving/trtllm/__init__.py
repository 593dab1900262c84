"""TensorRT-LLM's model names, for clients that call them: `preprocessing`, `tensorrt_llm`, `postprocessing` and
`tensorrt_llm_bls`. Only the first is a process; the others are ensembles."""
