"""A worker as a router has it, for as long as one call to it lasts."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.core.errors import RequestError
from baton.core.pace import Pace
from baton.core.request import Load
from baton.core.worker_view import Capacity, WorkerView
from baton.rpc import wire
from baton.rpc.adapter_registry import AdapterRegistry
from baton.rpc.send_queue import SendQueue
from baton.v1.worker_pb2 import (
    DecodeRequest,
    DecodeResponse,
    Naming,
    SequenceToken,
    StartSequence,
    WorkerInfo,
    WorkerReport,
)


@dataclass(frozen=True)
class Alone:
    """From now on the worker computes nothing but this sequence."""


@dataclass(frozen=True)
class Lost:
    """The worker is gone, and the sequence with it."""

    died: bool  # rather than left


News = SequenceToken | RequestError | Alone | Lost


class Worker(WorkerView):
    def __init__(self, address: str, info: WorkerInfo) -> None:
        super().__init__(info.fingerprint, Capacity(info.blocks, info.max_sequences, info.max_adapters))
        self.address = address
        self.kv_address = info.advertised_address or address  # with kv_authority, how other workers call it
        self.kv_authority = info.authority
        self.boot_id = info.boot_id
        self.identity = wire.decode_identity(info)
        self.connected = True
        self.draining = False  # by its own account
        self.retired = False  # its name no longer leads to it
        self.heard_at = time.monotonic()
        self.holds = 0  # trips that may yet need it
        self._cache_number: int | None = None

    @property
    def leaving(self) -> bool:
        return self.draining or self.retired

    def hear(self, report: WorkerReport) -> bool:
        """False if a cache event is missing."""
        self.report(wire.decode_values(Load, report.load), wire.decode_values(Pace, report.pace))
        self.draining, self.heard_at = report.draining, time.monotonic()
        for event in report.cache:
            if self._cache_number not in (None, event.number - 1):
                return False
            self._cache_number = event.number
            self.change_cache(event.stored, event.removed)
        return True

    def disconnect(self) -> None:
        self.connected = False


class DecodeWorker(Worker):
    def __init__(
        self, address: str, info: WorkerInfo, outbox: SendQueue[DecodeRequest], ledger: AdapterRegistry
    ) -> None:
        super().__init__(address, info)
        self._outbox = outbox
        self._receivers: dict[int, Callable[[News], None]] = {}
        self._sequence_ids = itertools.count()
        self._ledger = ledger
        ledger.subscribe(self._tell)

    def start(self, start: StartSequence, receiver: Callable[[News], None]) -> int:
        """Returns the sequence's id. `receiver` hears of it until it finishes, fails or is lost."""
        start.id = next(self._sequence_ids)
        self._receivers[start.id] = receiver
        self._outbox.edit(start.ByteSize()).starts.append(start)
        return start.id

    def cancel(self, sequence_id: int) -> None:
        if self._receivers.pop(sequence_id, None):
            self._outbox.edit().cancels.append(sequence_id)

    def deliver(self, response: DecodeResponse) -> None:
        if namings := response.report.namings:
            self._ledger.merge(namings)
        receivers = self._receivers
        for sequence_id in response.alone:
            if receiver := receivers.get(sequence_id):
                receiver(Alone())
        for token in response.tokens:
            if receiver := receivers.pop(token.id, None) if token.finish_reason else receivers.get(token.id):
                receiver(token)
        for failure in response.failures:
            if receiver := receivers.pop(failure.id, None):
                receiver(wire.decode_failure(failure))

    def disconnect(self) -> None:
        super().disconnect()
        self._ledger.unsubscribe(self._tell)
        for sequence_id in list(self._receivers):
            if receiver := self._receivers.pop(sequence_id, None):
                receiver(Lost(died=not self.draining))

    def _tell(self, namings: Sequence[Naming]) -> None:
        self._outbox.edit(sum(naming.ByteSize() for naming in namings)).namings.extend(namings)
