"""Gives a service its page of metrics, and opens --metrics-port."""

import argparse
import asyncio
import logging
import math
import time
from collections.abc import Callable

from baton.rpc.server import Server
from baton.telemetry.exposition import Exposition
from baton.telemetry.server import MetricsServer

log = logging.getLogger(__name__)

HUNG_S = 30  # an event loop that has not turned for so long fails both probes


class Monitoring(Exposition):
    """Make it just before the model is loaded. That holds up the event loop, which is watched from its next turn."""

    def __init__(self, args: argparse.Namespace, ready: Callable[[], bool], alive: Callable[[], bool]) -> None:
        super().__init__([*args.served_model_name, args.model][0] if "model" in args else "")
        self.address = ""
        if args.metrics_port is not None:
            self._turned_at = math.inf
            asyncio.get_running_loop().call_soon(self._turn)
            probes = (lambda: self._turning() and ready()), (lambda: self._turning() and alive())
            self.address = MetricsServer(args.host, args.metrics_port, self, *probes).address
            if not args.parent:
                log.info("metrics are at http://%s/metrics", self.address)

    def _turn(self) -> None:
        self._turned_at = time.monotonic()
        asyncio.get_running_loop().call_later(1, self._turn)

    def _turning(self) -> bool:
        return time.monotonic() - self._turned_at < HUNG_S


def monitor(args: argparse.Namespace, server: Server) -> Monitoring:
    """Its probes answer as the server's health service does."""
    return Monitoring(args, lambda: server.ready, lambda: server.alive)
