"""The systems that the benchmark compares. Each runs in processes of its own, which end with its turn.
A `*_worker` file is the program of such a process, and is imported by nothing."""
