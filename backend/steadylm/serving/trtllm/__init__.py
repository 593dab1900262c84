"""For clients that call TensorRT-LLM's model names. Only `preprocessing` is a Python model. `tensorrt_llm`,
`tensorrt_llm_bls` and `postprocessing` are ensembles, which `model_config.py` defines."""
