"""Translates OpenAI's REST API to the gRPC API. It can do nothing that a gRPC client cannot."""
