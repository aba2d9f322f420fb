"""Baton, an LLM serving engine that splits prefill from decode."""
