"""HTTP details: bounded bodies, server-sent events, and noticing that a client has left."""

import asyncio
import codecs
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.core.errors import Code, RequestError
from baton.gateway.bodies import Json
from baton.gateway.errors import error_body, status_of
from baton.gateway.parsing import parse_json
from baton.rpc.heartbeats import with_heartbeats
from baton.rpc.off_loop import run_off_loop

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20

_HEARTBEAT = b": heartbeat\n\n"  # a comment, which clients skip
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]


async def read_body(request: Request, translate: Callable[[Any], T]) -> T:
    """Reads JSON whatever the content type says, since `curl -d` says something else."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")

    def read() -> T:
        return translate(parse_json(bytes(body).removeprefix(codecs.BOM_UTF8)))

    return await run_off_loop(len(body), read)


def json_response(content: Json, status: int = 200) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")


def error_response(error: RequestError, status: int | None = None) -> Response:
    response = json_response(error_body(error), status or status_of(error))
    if error.code is Code.UNAUTHENTICATED:
        response.headers["www-authenticate"] = "Bearer"
    if error.retry_after_s:
        response.headers["retry-after"] = str(math.ceil(error.retry_after_s))
    return response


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
        await json_response(await self._make())(scope, receive, send)


class EventStream(_Cancellable):
    """Sends each batch of events in one write. Once a heartbeat has sent the status, a failure must be `spelled`."""

    def __init__(
        self, events: AsyncGenerator[bytes, None], spelled: Callable[[RequestError], bytes], heartbeat_s: float
    ) -> None:
        super().__init__()
        self._events = events
        self._spelled = spelled
        self._heartbeat_s = heartbeat_s

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun, last = False, b""

        async def send_body(body: bytes) -> None:
            nonlocal begun
            if not begun:
                begun = True
                await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
            await send({"type": "http.response.body", "body": body, "more_body": True})

        try:
            async with (
                with_heartbeats(send_body, _HEARTBEAT, self._heartbeat_s) as write,
                aclosing(self._events) as events,
            ):
                async for body in events:
                    await write(body)
        except RequestError as error:
            if not begun:
                raise
            last = self._spelled(error)
        await send({"type": "http.response.body", "body": last})
