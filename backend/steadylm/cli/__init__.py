"""The `steadylm` commands."""
