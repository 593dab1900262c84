"""Who runs in the next step, and in which KV blocks: sequences, the block pool, admission, preemption and drafts.
Pure: no torch, threads, clock or I/O. Events come in and step plans go out."""
