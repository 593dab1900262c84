"""Tool calls and reasoning, as text: reading them from a model's output, forcing them with a schema,
and putting them in the prompt where the chat template does not."""
