"""Operating-system plumbing: child processes, IPC, host resources and the errors that all packages share."""
