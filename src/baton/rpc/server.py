"""Listening sockets and gRPC servers."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from baton.core.errors import RequestError, StartupError
from baton.rpc.addresses import join_address
from baton.rpc.channels import KEEPALIVE, MAX_REQUEST_BYTES
from baton.rpc.cluster import Cluster
from baton.rpc.reflection import Check, add_reflection
from baton.rpc.status import Context, reporting_errors
from baton.rpc.tls import Certificates

LIVENESS = "liveness"

_FOR_EVER_S = 1e7  # `stop` cuts it short
_STATUS = health_pb2.HealthCheckResponse
_OPTIONS = [
    *KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or two workers would share a port in silence
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]

# grpcio logs a traceback when a caller leaves just before its call's status is sent.
logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: "ExecuteBatchError raised" not in record.getMessage())


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Open a listening socket, or explain why not."""
    if not host:
        raise StartupError("--host is empty; give 0.0.0.0 to listen on every address")
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}; change {flag} or --host") from error


class _Doorman(grpc.aio.ServerInterceptor):
    """Acts once for each call, before any of it is read. Probes carry no credentials, so health needs none."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        try:
            if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
                self._cluster.check(details.invocation_metadata or ())
        except RequestError as error:
            refusal = error
        else:
            return await continuation(details)

        async def refuse(_requests: object, context: Context) -> None:
            async with reporting_errors(context):
                raise refusal

        return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """A gRPC server with health and reflection. It takes its port at once, before any slow loading."""

    def __init__(
        self, host: str, port: int, tls: Certificates | None = None, max_age_s: float = 0, cluster: Cluster | None = None
    ) -> None:
        """A worker's serves `only` its cluster. A connection past `max_age_s` gets no new calls, and loses none."""
        listen(host, port, "--grpc-port").close()  # gRPC would not say why it cannot bind
        aging = [("grpc.max_connection_age_ms", max(1, round(max_age_s * 1000)))] if max_age_s else []
        self.grpc = grpc.aio.server(options=[*_OPTIONS, *aging], interceptors=[_Doorman(cluster)] if cluster else None)
        wanted = join_address(host, port)
        self.port = (
            self.grpc.add_secure_port(wanted, tls.for_grpc_server()) if tls else self.grpc.add_insecure_port(wanted)
        )
        self.address = join_address(host, self.port)
        self._health = health.aio.HealthServicer()
        self._services: Sequence[str] = ()
        self._draining = False
        self.ready, self.alive = False, True

    async def start(self, services: Sequence[str], serving: bool = True, authorize_reflection: Check | None = None) -> None:
        self._services = services
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        add_reflection(self.grpc, [*services, health.SERVICE_NAME], authorize_reflection)
        await self.set_serving(serving)
        await self.grpc.start()

    async def set_serving(self, serving: bool, alive: bool = True) -> None:
        """Readiness is asked for by no name or a service's, and liveness by LIVENESS."""
        self.ready, self.alive = serving and alive and not self._draining, alive
        statuses = dict.fromkeys(("", *self._services), self.ready) | {LIVENESS: alive}
        for service, good in statuses.items():
            await self._health.set(service, _STATUS.SERVING if good else _STATUS.NOT_SERVING)

    async def begin_draining(self) -> None:
        """Readiness fails from now on."""
        self._draining, self.ready = True, False
        for service in ("", *self._services):
            await self._health.set(service, _STATUS.NOT_SERVING)

    async def drain(self, delay_s: float = 0) -> None:
        """Refuses new calls once proxies have had `delay_s` to notice, and returns when the others have ended."""
        await self.begin_draining()
        await asyncio.sleep(delay_s)
        await asyncio.shield(self.grpc.stop(grace=_FOR_EVER_S))

    async def stop(self) -> None:
        await self.grpc.stop(grace=0.2)
