"""Generates `model_repository/` and the reference pages of the docs. Run it with `scripts/generate`."""
