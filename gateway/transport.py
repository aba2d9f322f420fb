"""HTTP details: bounded bodies, server-sent events, and noticing that a client has left."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.core.errors import RequestError
from baton.gateway.errors import error_body, error_response, explain

Model = TypeVar("Model", bound=BaseModel)
Json = dict[str, Any]

MAX_BODY_BYTES = 16 << 20


async def read_body(request: Request, model: type[Model]) -> Model:
    """Reads JSON whatever the content type says, since `curl -d` says something else."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise explain(error) from error


class _Cancellable(Response):
    """A response whose work stops when the client leaves. Until its headers are sent, a failure gets a real status."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(scope, receive, send))
        left = asyncio.ensure_future(receive())  # the body has been read, so what comes next is a disconnect
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        finally:
            work.cancel()
            left.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class LaterJson(_Cancellable):
    def __init__(self, make: Callable[[], Awaitable[Json]]) -> None:
        super().__init__()
        self._make = make

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Response(to_json(await self._make()), media_type="application/json")(scope, receive, send)


class EventStream(_Cancellable):
    """Sends each list of events in one write."""

    def __init__(self, batches: AsyncGenerator[list[Json], None]) -> None:
        super().__init__()
        self._batches = batches

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Json], end: bytes = b"") -> None:
            body = b"".join([b"data: %b\n\n" % to_json(event) for event in events]) + end
            await send({"type": "http.response.body", "body": body, "more_body": not end})

        async with aclosing(self._batches) as batches:
            first = await anext(batches)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write(first)
            failure = []
            try:
                async for events in batches:
                    await write(events)
            except RequestError as error:
                failure = [error_body(error)]
            await write(failure, b"data: [DONE]\n\n")
