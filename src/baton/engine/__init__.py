"""Runs a model for a stream of requests. Knows nothing of the network."""
