"""The router validates requests, places them on workers, and streams their answers as text."""
