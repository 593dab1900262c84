"""Times each kernel's candidate tiles on a GPU, checks them against the reference, and writes the tile table."""
