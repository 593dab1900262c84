"""The systems that the benchmark compares, one a file. Each runs in processes of its own, which end with its run."""
