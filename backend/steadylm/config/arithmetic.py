"""The version of the arithmetic that docs/arithmetic.md specifies."""

ARITHMETIC_VERSION = 1
"""Fingerprints cover this. A change that moves one bit of any answer must raise it."""
