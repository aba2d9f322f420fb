"""Adds advice to the failure of a command's first call to its --router."""

import contextlib
from collections.abc import Iterator

from baton.core.errors import Code, RequestError, StartupError


@contextlib.contextmanager
def explaining_router(address: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"cannot use {address}: {error.message}{_advice(error)}") from error


def _advice(error: RequestError) -> str:
    if error.code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
        return "; give a key as --api-key or BATON_API_KEY"
    if error.code is Code.UNAVAILABLE and error.reason != "UNREACHABLE":
        return ""  # a router has answered, and its message says what it lacks
    return "; start `baton serve`, or check the TLS flags and that --router is its gRPC address"
