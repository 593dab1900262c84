"""Checks of the models' answers against transformers."""
