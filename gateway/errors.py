"""Failures in OpenAI's form."""

from typing import Any

from pydantic import ValidationError
from starlette.responses import JSONResponse

from baton.core.errors import Code, RequestError, invalid

# OpenAI's SDK retries 408, 409, 429 and 5xx, so those are only for what a retry can mend.
_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
# A gRPC field's REST name is the last part of its path, but for these.
_PARAMS = {"chat": "messages"}


def error_body(error: RequestError) -> dict[str, Any]:
    leaf = error.field.removeprefix("sampling.").removeprefix("stopping.").removeprefix("output.").removeprefix("chat.")
    param = _PARAMS.get(leaf, leaf)
    named = error.field and error.message.startswith(f"{error.field} ")
    status = _STATUSES[error.code]
    return {
        "error": {
            "message": param + error.message.removeprefix(error.field) if named else error.message,
            "type": "server_error"
            if status >= 500
            else "rate_limit_error"
            if status == 429
            else "invalid_request_error",
            "param": param or None,
            "code": error.reason.lower() or None,
        }
    }


def error_response(error: RequestError, status: int | None = None) -> JSONResponse:
    return JSONResponse(error_body(error), status or _STATUSES[error.code])


def explain(error: ValidationError) -> RequestError:
    # Of a union's branches, the one that got furthest is the one that was meant.
    first_field = error.errors()[0]["loc"][:1]
    fault = max((e for e in error.errors() if e["loc"][:1] == first_field), key=lambda e: len(e["loc"]))
    if not fault["loc"]:
        return RequestError(Code.INVALID_ARGUMENT, f"The body must be a JSON object: {fault['msg']}")
    steps = [step for step in fault["loc"] if isinstance(step, int) or (step.isidentifier() and step != "str")]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return invalid(path, f"is not valid: {fault['msg']}")
