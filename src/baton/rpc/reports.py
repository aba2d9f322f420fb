"""Keeps a worker's routers informed of its load, pace and cache, and of its being alive."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.core.errors import Code, RequestError
from baton.core.identity import ModelIdentity
from baton.core.pace import PaceMeter
from baton.core.request import CacheChanged, Event, Load, Stepped
from baton.core.scheduler import SchedulerConfig
from baton.core.worker_view import Capacity
from baton.rpc import wire
from baton.rpc.adapter_registry import AdapterRegistry
from baton.rpc.send_queue import SendQueue
from baton.rpc.status import Context
from baton.v1.worker_pb2 import CacheEvent, Naming, WorkerReport

_NEWS_DELAY_S = 0.02  # news rides on tokens; to a router that gets none, a message for each step would be a waste
_LEAST_HEARTBEAT_S = 0.05


@dataclass(eq=False)
class Follower:
    """One router's call. The outbox's messages have a `report`."""

    outbox: SendQueue[Any]
    heartbeat_ms: int = 0
    cache: list[CacheEvent] = field(default_factory=list)  # not yet sent
    behind: bool = False
    sent_at: float = 0

    def tell(self, namings: Sequence[Naming]) -> None:
        self.outbox.edit().report.namings.extend(namings)


class Reporter:
    def __init__(self, identity: ModelIdentity, config: SchedulerConfig) -> None:
        self.meter = PaceMeter(config.max_step_tokens)
        self.ledger = AdapterRegistry()
        self._info = wire.encode_identity(identity, Capacity(config.blocks, config.max_sequences, config.max_adapters))
        self._load = Load()
        self._cached: set[int] = set()
        self._cache_number = 0
        self._followers: set[Follower] = set()
        self._telling: asyncio.TimerHandle | None = None
        self._draining = self._stuck = False

    @property
    def followed(self) -> bool:
        return bool(self._followers)

    def advertise(self, address: str, authority: str) -> None:
        self._info.advertised_address, self._info.authority = address, authority

    def on_events(self, events: Sequence[Event], load: Load) -> None:
        for event in events:
            if isinstance(event, Stepped):
                self.meter.step(time.monotonic(), event.seconds, event.rows, event.samples)
            elif isinstance(event, CacheChanged):
                self._change_cache(event.changes)
        self._load = load
        self._announce()

    def begin_draining(self) -> None:
        self._draining = True
        self._announce()

    def set_stuck(self, stuck: bool) -> None:
        self._stuck = stuck
        self._announce()

    def check_alive(self) -> None:
        if self._stuck:
            raise RequestError(Code.UNAVAILABLE, "its engine is stuck", reason="STUCK")

    def send_heartbeats(self) -> None:
        """To be called several times within the shortest heartbeat."""
        now = time.monotonic()
        for follower in self._followers:
            if follower.heartbeat_ms and now - follower.sent_at >= max(
                _LEAST_HEARTBEAT_S, follower.heartbeat_ms / 1000
            ):
                follower.outbox.edit()

    async def serve(self, follower: Follower, context: Context) -> None:
        """Sends the outbox's messages, each with a report, until it is cancelled or the engine is stuck."""
        if self._draining:
            raise RequestError(Code.UNAVAILABLE, "it is shutting down", reason="SHUTTING_DOWN")
        self.check_alive()
        follower.outbox.edit().report.worker.CopyFrom(self._info)
        follower.cache.append(CacheEvent(number=self._cache_number, stored=self._cached))
        self._followers.add(follower)
        self.ledger.subscribe(follower.tell)
        try:
            while True:
                response = await follower.outbox.take()
                self.check_alive()
                self._fill(response.report, follower)
                await context.write(response)
        finally:
            self._followers.remove(follower)
            self.ledger.unsubscribe(follower.tell)

    def _fill(self, report: WorkerReport, follower: Follower) -> None:
        follower.behind, follower.sent_at = False, time.monotonic()
        load, pace = vars(self._load), vars(self.meter.pace(follower.sent_at))
        report.MergeFrom(WorkerReport(load=load, pace=pace, cache=follower.cache, draining=self._draining))
        follower.cache.clear()

    def _change_cache(self, changes: Mapping[int, bool]) -> None:
        stored, removed = [key for key in changes if changes[key]], [key for key in changes if not changes[key]]
        self._cached.difference_update(removed)
        self._cached.update(stored)
        self._cache_number += 1
        event = CacheEvent(number=self._cache_number, stored=stored, removed=removed)
        for follower in self._followers:
            follower.cache.append(event)

    def _announce(self) -> None:
        for follower in self._followers:
            if follower.outbox.is_empty:  # or the message that waits there will tell it
                follower.behind = True
                self._telling = self._telling or asyncio.get_running_loop().call_later(_NEWS_DELAY_S, self._tell)

    def _tell(self) -> None:
        self._telling = None
        for follower in self._followers:
            if follower.behind:
                follower.outbox.edit()
