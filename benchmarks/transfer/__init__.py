"""Measures KV transfer."""
