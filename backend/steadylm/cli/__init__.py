"""The `steadylm` command: its options, and finding and supervising tritonserver."""
