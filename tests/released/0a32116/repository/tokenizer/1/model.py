from steadylm.serving.tokenizer import TritonPythonModel

__all__ = ["TritonPythonModel"]
