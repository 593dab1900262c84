"""What a model's or a LoRA adapter's files say, read without torch and without loading any weight."""
