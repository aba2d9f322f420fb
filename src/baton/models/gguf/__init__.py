"""GGUF, the format of llama.cpp: one file for a model's settings, tokenizer and weights."""
