"""Finds the workers, keeps a link to each, places sequences on them, and fails over between them."""
