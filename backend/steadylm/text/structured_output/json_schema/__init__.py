"""JSON schemas. `prepare.py` finds what a grammar can enforce of one, and `check.py` validates a finished output.

The other files serve `prepare.py`, for a schema that llguidance does not take as it is.
"""
