"""Checks and times the GPU back end on a real card."""
