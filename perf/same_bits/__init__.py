"""The table that shows the same answers on every instruction set, thread count and number of ranks."""
