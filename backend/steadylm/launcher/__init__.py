"""Finds, starts and supervises tritonserver and the gateway, for `steadylm serve`. Start at `launcher.py`."""
