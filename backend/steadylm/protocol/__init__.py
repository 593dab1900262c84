"""The typed values that pass between processes: requests, engine outputs, responses and errors."""
