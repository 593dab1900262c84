"""OpenAI's Responses API.

`request.py` has the body, with its parts in `input_items.py` and `tools.py`. `history.py` adds the earlier items from
`store.py`, and `prompt.py` turns them all into a `Conversation`. `handler.py` runs that, and `output_items.py` writes
the answer as items and their events.
"""
