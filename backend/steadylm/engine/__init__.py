"""The step loop, the process that it runs in, and the supervisor that the `llm` model holds it by.
`protocol` and `supervisor` are the parent's side, and load no torch."""
