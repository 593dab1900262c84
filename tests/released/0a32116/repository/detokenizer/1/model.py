from steadylm.serving.detokenizer import TritonPythonModel

__all__ = ["TritonPythonModel"]
