"""Carries a RequestError as a gRPC status with google.rpc details, and back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from baton.core.errors import Code, RequestError

Context = grpc.aio.ServicerContext[Any, Any]

_DETAILS_KEY = "grpc-status-details-bin"
_GRPC_CODES = {code.value[0]: code for code in grpc.StatusCode}
# Trailers hold the message three times, and many clients drop trailers beyond 8 KiB.
_MAX_MESSAGE_BYTES = 1000


@asynccontextmanager
async def reporting_errors(context: Context) -> AsyncIterator[None]:
    """End the call with the status of any RequestError raised inside."""
    try:
        yield
    except RequestError as error:
        message = error.message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        status = status_pb2.Status(code=error.code.value, message=message)
        if error.field:
            violation = error_details_pb2.BadRequest.FieldViolation(field=error.field, description=message)
            status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
        if error.reason:
            status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="baton"))
        await context.abort(_GRPC_CODES[error.code.value], message, ((_DETAILS_KEY, status.SerializeToString()),))


def to_request_error(error: Any) -> RequestError:
    """Takes a failed call, of either the blocking or the asyncio API."""
    name = "UNAVAILABLE" if error.code() is grpc.StatusCode.CANCELLED else error.code().name
    bad_request, info = error_details_pb2.BadRequest(), error_details_pb2.ErrorInfo()
    for key, value in error.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(bad_request if detail.Is(bad_request.DESCRIPTOR) else info)
    field = next((violation.field for violation in bad_request.field_violations), "")
    if name == "UNAVAILABLE" and _DETAILS_KEY not in dict(tuple(error.trailing_metadata() or ())):
        return RequestError(Code.UNAVAILABLE, "the router cannot be reached", reason="UNREACHABLE")
    return RequestError(Code.__members__.get(name, Code.INTERNAL), error.details() or name, field, info.reason)
