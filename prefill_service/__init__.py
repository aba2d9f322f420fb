"""Computes the KV blocks of prompts."""
