from steadylm.serving.llm import TritonPythonModel

__all__ = ["TritonPythonModel"]
