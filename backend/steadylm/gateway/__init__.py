"""The OpenAI-compatible HTTP server. It is an asynchronous gRPC client of Triton, with no tokenizer and no settings.

A request passes through `middleware` and a route in `app` to its API's handler in `completions`, `chat` or `responses`.
The handler builds a `GenerateRequest`, which a `Generation` runs through an `Upstream`. The handler then formats each
`OutputDelta`.
"""
