"""Serves the routes over HTTP, inside the caller's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from baton.gateway.app import create_app
from baton.rpc.api import Api


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the command line, which has more to stop than this


@contextlib.asynccontextmanager
async def serving_http(api: Api, listener: socket.socket, docs: bool) -> AsyncIterator[None]:
    config = uvicorn.Config(
        create_app(api, docs),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=1,
    )
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
