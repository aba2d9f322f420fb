"""Requests, blocks, scheduling and placement. Integers only: no torch, gRPC, threads or clock."""
