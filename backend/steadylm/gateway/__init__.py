"""The OpenAI-compatible HTTP server. It is an asynchronous gRPC client of Triton, with no tokenizer and no model.

A request arrives through `connections`, and passes `middleware` and a route in `app`. It reaches the handler of its
API, in `completions`, `chat` or `responses`. The handler builds a `GenerateRequest`, which a `Generation` runs through
an `Upstream`. The handler then formats each `OutputDelta`.
"""
