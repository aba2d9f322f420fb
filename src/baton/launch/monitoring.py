"""Serves a service's metrics and health probes on --metrics-port."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from baton.launch.settings import FrontendSettings, WorkerSettings
from baton.rpc.server import Server
from baton.telemetry.exposition import Exposition
from baton.telemetry.server import MetricsServer

log = logging.getLogger(__name__)

HUNG_S = 30  # an event loop that has been blocked for this long fails both probes


class Monitoring(Exposition):
    """Create this just before the model is loaded.

    Loading blocks the event loop. The loop is watched only from its next iteration, so the probes pass meanwhile.
    """

    def __init__(
        self,
        settings: FrontendSettings | WorkerSettings,
        model_name: str,
        ready: Callable[[], bool],
        alive: Callable[[], bool],
    ) -> None:
        super().__init__(model_name)
        self.address = ""
        self._last_tick_at = math.inf
        port = settings.telemetry.metrics_port
        if port is None:
            return
        asyncio.get_running_loop().call_soon(self._tick)
        self.address = MetricsServer(
            settings.host,
            port,
            self,
            lambda: self._loop_is_responsive() and ready(),
            lambda: self._loop_is_responsive() and alive(),
        ).address
        if not (isinstance(settings, WorkerSettings) and settings.supervised):
            log.info("metrics are at http://%s/metrics", self.address)

    def _tick(self) -> None:
        self._last_tick_at = time.monotonic()
        asyncio.get_running_loop().call_later(1, self._tick)

    def _loop_is_responsive(self) -> bool:
        return time.monotonic() - self._last_tick_at < HUNG_S


def monitor(settings: FrontendSettings | WorkerSettings, model_name: str, server: Server) -> Monitoring:
    """The probes answer as the gRPC server's health service does."""
    return Monitoring(settings, model_name, lambda: server.ready, lambda: server.alive)
