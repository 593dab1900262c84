"""The Triton Python models, and the files of the model repository that holds them.

Stored repositories import `llm`, `tokenizer`, `detokenizer`, `unary` and `trtllm.preprocessing` by name, so those
modules must not move. They and `base_model` load only inside Triton. The other modules load anywhere.
"""
