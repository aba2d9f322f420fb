"""Moves KV blocks from one pool to another."""
