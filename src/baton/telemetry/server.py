"""--metrics-port: metrics and probes in plain HTTP. Threads answer, so it works while a model is being loaded."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from baton.rpc.addresses import join_address
from baton.rpc.server import listen
from baton.telemetry.exposition import CONTENT_TYPE, Exposition

MAX_CONNECTIONS = 64

_PATIENCE_S = 5  # for a caller to speak or to read


class MetricsServer(ThreadingHTTPServer):
    def __init__(
        self, host: str, port: int, exposition: Exposition, ready: Callable[[], bool], alive: Callable[[], bool]
    ) -> None:
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listen(host, port, "--metrics-port")
        self.address = join_address(host, self.socket.getsockname()[1])
        self.exposition = exposition
        self.probes = {"/health": ready, "/live": alive}
        self._connections: dict[socket.socket, None] = {}  # oldest first
        threading.Thread(target=self.serve_forever, args=(60,), name="metrics", daemon=True).start()

    def process_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        """The oldest connection gives way, so that idle ones cannot keep a probe out."""
        self._connections = {each: None for each in self._connections if each.fileno() >= 0} | {request: None}
        if len(self._connections) > MAX_CONNECTIONS:
            del self._connections[oldest := next(iter(self._connections))]
            try:
                oldest.shutdown(socket.SHUT_RDWR)
            except OSError:
                oldest.close()
        super().process_request(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = _PATIENCE_S

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            self.close_connection = True

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            status, body = 200, self.server.exposition.page()
        elif probe := self.server.probes.get(path):
            status, body = 200 if probe() else 503, b""
        else:
            status, body = 404, b"This port has /metrics, /health and /live.\n"
        self.send_response(status)
        self.send_header("content-type", CONTENT_TYPE)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
