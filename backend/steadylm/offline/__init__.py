"""Offline use: `steadylm.LLM` and `steadylm batch`. Each starts a private server, and is only a client of it."""
