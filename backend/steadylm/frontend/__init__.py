"""The requests inside the `llm` process, between Triton's tensors and the engine processes. It needs no Triton.

`InputProcessor` validates a request. It then goes through `Dispatcher` (the thread and the lock), `RequestManager`
(live requests and their replies) and `DPRouter` (which engine) to an `EngineClient` (the engine's process).
"""
