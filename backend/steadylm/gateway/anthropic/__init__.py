"""Anthropic's Messages API.

`request.py` has the body, with its parts in `content.py`, `tools.py` and `context_editing.py`. `prompt.py` turns it
into a `Conversation`. `handler.py` runs that, and `response.py` writes the answer as content blocks and their events.
"""
