from steadylm.serving.unary import TritonPythonModel

__all__ = ["TritonPythonModel"]
