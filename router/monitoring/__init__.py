"""The metrics, trace and log line of each call."""
