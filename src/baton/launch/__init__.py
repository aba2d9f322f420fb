"""Builds services from typed settings, and supervises their processes."""
