"""Images in prompts: decoding their files, and turning them into prompt tokens and pixel arrays. It needs no torch."""
