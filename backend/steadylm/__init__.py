"""An LLM server packaged as a Triton Inference Server model repository.

Its interfaces are the `steadylm` command, the tensors and `steadylm_client`; these modules are internal.
"""
