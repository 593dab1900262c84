"""The engine process, which joins a scheduler to a model runner. Start at `process.py`, and then read `engine.py`.

The parent's end of the process is `frontend/engine_client.py`. Importing `messages.py` does not load torch.
"""
