"""The error that makes `baton` exit with status 2."""


class UsageError(Exception):
    """A command, a flag or a value is wrong. The message says how to correct it."""
