"""Translates REST APIs to the gRPC API, one folder for each. It can do nothing that a gRPC client cannot."""
