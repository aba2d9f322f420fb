"""Records each call in the metrics, a trace and the log."""
