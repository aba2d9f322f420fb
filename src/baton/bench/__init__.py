"""Measurements of Baton."""
