"""Sends a worker's reports to its routers: its load, pace, prefix cache and adapters, and heartbeats."""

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
from baton.rpc.heartbeats import MIN_WORKER_HEARTBEAT_S
from baton.rpc.send_queue import SendQueue
from baton.rpc.status import Context
from baton.v1.worker_pb2 import CacheEvent, WorkerReport
from baton.v1.worker_pb2 import Naming as AdapterRecord

# A report travels with each batch of tokens. A router that gets no tokens waits this long for one, to save messages.
_REPORT_DELAY_S = 0.02


@dataclass(eq=False)
class Subscriber:
    """One router's stream of reports. The messages in `send_queue` must have a `report` field."""

    send_queue: SendQueue[Any]
    heartbeat_ms: int = 0
    unsent_cache_events: list[CacheEvent] = field(default_factory=list)
    needs_report: bool = False
    sent_at: float = 0

    def queue_report(self) -> None:
        """Any message will do, since its report is filled in as it is sent."""
        self.send_queue.pending_message()

    def queue_adapter_records(self, records: Sequence[AdapterRecord]) -> None:
        self.send_queue.pending_message().report.namings.extend(records)


class Reporter:
    """Tracks the state that a worker reports, and sends it to every router that has a stream open."""

    def __init__(self, identity: ModelIdentity, config: SchedulerConfig) -> None:
        self.meter = PaceMeter(config.max_step_tokens)
        self.adapter_registry = AdapterRegistry()
        self._info = wire.identity_to_proto(
            identity, Capacity(config.blocks, config.max_sequences, config.max_adapters)
        )
        self._load = Load()
        self._cached_keys: set[int] = set()
        self._last_cache_event = 0
        self._subscribers: set[Subscriber] = set()
        self._report_timer: asyncio.TimerHandle | None = None
        self._draining = False
        self._stuck = False

    @property
    def has_subscribers(self) -> bool:
        return bool(self._subscribers)

    def advertise(self, address: str, authority: str) -> None:
        self._info.advertised_address = address
        self._info.authority = authority

    def on_events(self, events: Sequence[Event], load: Load) -> None:
        for event in events:
            if isinstance(event, Stepped):
                self.meter.step(time.monotonic(), event.seconds, event.rows, event.samples)
            elif isinstance(event, CacheChanged):
                self._change_cache(event.changes)
        self._load = load
        self._schedule_reports()

    def begin_draining(self) -> None:
        self._draining = True
        self._schedule_reports()

    def set_stuck(self, stuck: bool) -> None:
        self._stuck = stuck
        self._schedule_reports()

    def check_alive(self) -> None:
        if self._stuck:
            raise RequestError(Code.UNAVAILABLE, "its engine is stuck", reason="STUCK")

    def send_heartbeats(self) -> None:
        """Queues the heartbeats that are due. The worker calls this on a short timer."""
        now = time.monotonic()
        for subscriber in self._subscribers:
            interval_s = max(MIN_WORKER_HEARTBEAT_S, subscriber.heartbeat_ms / 1000)
            if subscriber.heartbeat_ms and now - subscriber.sent_at >= interval_s:
                subscriber.queue_report()

    async def serve(self, subscriber: Subscriber, context: Context) -> None:
        """Sends the queued messages, each with a report, until it is cancelled or the engine is stuck."""
        if self._draining:
            raise RequestError(Code.UNAVAILABLE, "it is shutting down", reason="SHUTTING_DOWN")
        self.check_alive()
        subscriber.send_queue.pending_message().report.worker.CopyFrom(self._info)
        subscriber.unsent_cache_events.append(CacheEvent(number=self._last_cache_event, stored=self._cached_keys))
        self._subscribers.add(subscriber)
        self.adapter_registry.subscribe(subscriber.queue_adapter_records)
        try:
            while True:
                response = await subscriber.send_queue.take()
                self.check_alive()
                self._fill_report(response.report, subscriber)
                await context.write(response)
        finally:
            self._subscribers.remove(subscriber)
            self.adapter_registry.unsubscribe(subscriber.queue_adapter_records)

    def _fill_report(self, report: WorkerReport, subscriber: Subscriber) -> None:
        now = time.monotonic()
        state = WorkerReport(
            load=vars(self._load),
            pace=vars(self.meter.pace(now)),
            cache=subscriber.unsent_cache_events,
            draining=self._draining,
        )
        report.MergeFrom(state)
        subscriber.unsent_cache_events.clear()
        subscriber.needs_report = False
        subscriber.sent_at = now

    def _change_cache(self, changes: Mapping[int, bool]) -> None:
        stored = [key for key, is_cached in changes.items() if is_cached]
        removed = [key for key, is_cached in changes.items() if not is_cached]
        self._cached_keys.difference_update(removed)
        self._cached_keys.update(stored)
        self._last_cache_event += 1
        event = CacheEvent(number=self._last_cache_event, stored=stored, removed=removed)
        for subscriber in self._subscribers:
            subscriber.unsent_cache_events.append(event)

    def _schedule_reports(self) -> None:
        for subscriber in self._subscribers:
            if not subscriber.send_queue.is_empty:
                continue  # the queued message will carry a report
            subscriber.needs_report = True
            if not self._report_timer:
                self._report_timer = asyncio.get_running_loop().call_later(_REPORT_DELAY_S, self._queue_reports)

    def _queue_reports(self) -> None:
        self._report_timer = None
        for subscriber in self._subscribers:
            if subscriber.needs_report:
                subscriber.queue_report()
