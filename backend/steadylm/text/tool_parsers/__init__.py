"""Streaming parsers for tool calls and reasoning in a model's output, and the schema that forces a tool call."""
