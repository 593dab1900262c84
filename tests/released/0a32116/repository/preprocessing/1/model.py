from steadylm.serving.trtllm.preprocessing import TritonPythonModel

__all__ = ["TritonPythonModel"]
