"""The Triton models, and the repository that holds them.
The only package that imports triton_python_backend_utils; `contract`, `repository` and `link` load without it."""
