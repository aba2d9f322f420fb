"""The workers that a router knows, its links to them, and failover between them."""
