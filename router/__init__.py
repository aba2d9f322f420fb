"""Text in and out: validates requests, places them on workers, and streams the answers."""
