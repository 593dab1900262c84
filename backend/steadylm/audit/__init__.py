"""`steadylm audit`: tests whether an OpenAI-compatible server's answers depend on its load or on its caches."""
