"""Between text and tokens: tokenizing, chat templates, incremental decoding and stop strings."""
