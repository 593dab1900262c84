"""Other people's clients, run against a real server. Each is installed into an environment of its own."""
