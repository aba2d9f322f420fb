"""gRPC plumbing that all the services share."""
