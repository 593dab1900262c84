"""How many of a folder's JSON schemas are accepted, and whether every invalid output is reported."""
