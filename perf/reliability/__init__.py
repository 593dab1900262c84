"""Long runs of a real server under faults."""
