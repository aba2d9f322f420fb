"""The decode service, which generates tokens."""
