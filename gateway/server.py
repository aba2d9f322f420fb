"""Serves the routes over HTTP, inside the caller's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI

from baton.gateway.app import check_ready, create_app
from baton.rpc.api import Api
from baton.rpc.config import PortConfig
from baton.rpc.tls import Certificates
from baton.telemetry.exposition import Exposition

# This outlasts a proxy's usual idle timeout. Otherwise a proxy might reuse a connection just as the server closes it.
_KEEP_ALIVE_S = 75


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process handles signals itself, because it has more to stop than the HTTP server.


class HttpServer:
    """A running HTTP server."""

    def __init__(self, app: FastAPI, api: Api, listener: socket.socket, tls: Certificates | None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()
        config.ssl = tls.for_http_server() if tls else None
        self._app = app
        self._api = api
        self._server = _Uvicorn(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def check_ready(self) -> None:
        """Raises what /health would answer with."""
        await check_ready(self._app, self._api)

    async def drain(self, delay_s: float = 0) -> None:
        """Fails readiness, closes the port `delay_s` later, and returns when the last request has been answered."""
        self._app.state.draining = True
        await asyncio.sleep(delay_s)
        self._server.should_exit = True
        await asyncio.shield(self._serving)


@contextlib.asynccontextmanager
async def serving_http(
    api: Api, listener: socket.socket, exposition: Exposition, config: PortConfig, tls: Certificates | None
) -> AsyncIterator[HttpServer]:
    http = HttpServer(create_app(api, exposition, config), api, listener, tls)
    try:
        yield http
    finally:
        # Requests that the shutdown has just failed get a second to send their errors.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(http.drain(), 1)
