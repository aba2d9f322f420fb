"""The metrics and tracing code that all the services share."""
