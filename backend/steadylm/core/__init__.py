"""The values that every layer shares: settings, requests, results and errors.
Standard library only, so that any process can import them."""
