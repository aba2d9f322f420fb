"""Finds a model's files, reads its config, tokenizer and weights, and runs its forward pass."""
