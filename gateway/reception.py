"""What every HTTP request meets first: it gets an id and a span, is counted, and must show its key."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.core.errors import RequestError
from baton.gateway.transport import error_response
from baton.rpc.api import Api
from baton.rpc.headers import REQUEST_ID, Headers
from baton.telemetry.instruments import SECONDS, Instruments
from baton.telemetry.spans import Span

OPEN_PATHS = ("/health", "/ping", "/live", "/metrics")

_METHODS = ("GET", "POST", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_CLIENT_LEFT = 499  # as nginx has it


class HttpMetrics(Instruments):
    def __init__(self) -> None:
        super().__init__()
        self.in_flight = self.gauge("baton_http_requests_in_flight", "Without probes and scrapes.")
        self.requests = self.counter("baton_http_requests", "Those that have ended.", route=(), status=())
        self.seconds = self.histogram("baton_http_request_seconds", "To an answer's last byte.", SECONDS, "route")


class Reception:
    """ASGI middleware. A route finds the caller's view of the API in `request.state.api`."""

    def __init__(self, app: ASGIApp, api: Api, metrics: HttpMetrics) -> None:
        self._app = app
        self._api = api
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        pairs = ((name.decode("latin-1"), value) for name, value in scope["headers"])
        headers = Headers.read(pairs, (scope.get("client") or [""])[0]).with_request_id()
        method = scope["method"] if scope["method"] in _METHODS else "HTTP"
        span, began, status = Span(method, headers), time.monotonic(), _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (REQUEST_ID.encode(), headers.request_id.encode())]
            await send(message)

        self._metrics.in_flight.inc()
        try:
            await self._admit(self._api.with_headers(span.outgoing_headers), scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")  # never the path itself, which a client chooses
            self._metrics.in_flight.dec()
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - began)
            span.update_name(f"{method} {route}")
            span.set_attributes(
                {"http.request.method": method, "http.route": route, "http.response.status_code": status}
            )
            span.end(str(status) if status >= 500 else "")

    async def _admit(self, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        """The key is checked before the body is read, so that a stranger cannot make us parse one."""
        try:
            await api.caller()
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        else:
            scope.setdefault("state", {})["api"] = api
            await self._app(scope, receive, send)
