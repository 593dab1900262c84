"""The arithmetic, behind one small interface: `reference` in plain torch, and `cpu` in numba.
Nothing here knows of requests or of any one architecture."""
