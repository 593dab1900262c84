"""What `llm` remembers of its steps and requests, and what it tells an operator: status, findings, log and traces.
`Observer` takes the events, and `Reports` answers questions. Nothing here affects an answer, or needs Triton."""
