"""Simulates a large fleet on the real placement code and schedulers."""
