"""Simulated workers: real schedulers and meters, with a model of how long steps and transfers take."""

import heapq
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from baton.core.blocks import BLOCK_TOKENS
from baton.core.pace import PaceMeter
from baton.core.request import (
    AbortHandOff,
    Admitted,
    Event,
    Failed,
    Filled,
    Goal,
    HandOff,
    PrefillSource,
    Request,
    Token,
)
from baton.core.scheduler import Scheduler, SchedulerConfig
from baton.core.step import Step, StepResult
from baton.core.worker_view import WorkerView

SHARED_CACHE = PrefillSource("the shared cache")
MESSAGE_S = 0.0005  # one way
_REPORT_S = 0.02

# Assumed, not measured: an 8B Llama in 16 bits, on a card that reads 2.7 TB/s and computes 600 TFLOP/s.
_KV_TOKEN_BYTES = 131_072
_WEIGHTS_S = 16e9 / 2.7e12
_ROW_S = 16e9 / 600e12
_ATTENDED_TOKEN_S = 4 * 4096 * 32 / 600e12
_READ_BLOCK_S = BLOCK_TOKENS * _KV_TOKEN_BYTES / 2.7e12
_SENT_BLOCK_S = BLOCK_TOKENS * _KV_TOKEN_BYTES / 25e9


def _step_s(step: Step) -> float:
    attention_s = sum(step.positions) * _ATTENDED_TOKEN_S + len(step.block_tables) * _READ_BLOCK_S
    return max(_WEIGHTS_S, len(step.token_ids) * _ROW_S) + attention_s


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self._agenda:
            self.now, _, action = heapq.heappop(self._agenda)
            action()


@dataclass(frozen=True)
class Job:
    request: Request
    listener: Callable[[Token | Filled], None]  # gets the first and last tokens, or the filled blocks
    shared_blocks: int = 0  # how many SHARED_CACHE can supply


class Worker:
    """Serves as a prefill or a decode worker, one step at a time."""

    def __init__(self, clock: Clock, config: SchedulerConfig, prefill_workers: Mapping[str, "Worker"]) -> None:
        self.clock = clock
        self.scheduler = Scheduler(config)
        self.meter = PaceMeter(config.max_step_tokens)
        self.views: list[WorkerView] = []  # one for each router
        self.link_free_at = 0.0
        self.rows = 0
        self.busy_s = 0.0
        self._prefill_workers = prefill_workers
        self._jobs: dict[int, Job] = {}
        self._admitted_at: dict[int, float] = {}
        self._transfers: dict[int, _Transfer] = {}
        self._stepping = self._report_is_due = False

    def add(self, job: Job) -> None:
        self._jobs[job.request.id] = job
        self.scheduler.add(job.request)
        self._work()

    def cancel(self, request_id: int) -> None:
        self._forget(request_id)
        self.scheduler.cancel(request_id)
        self._work()

    def end_hand_off(self, request_id: int, received: int) -> None:
        self._transfers.pop(request_id, None)
        self.scheduler.end_hand_off(request_id, received)
        self._work()

    def report(self) -> None:
        self._report_is_due = False
        load = self.scheduler.load()
        pace = self.meter.pace(self.clock.now)
        changes = self.scheduler.take_cache_changes()
        stored = [key for key, cached in changes.items() if cached]
        removed = [key for key, cached in changes.items() if not cached]

        def deliver() -> None:
            for view in self.views:
                view.report(load, pace)
                view.change_cache(stored, removed)

        self.clock.after(MESSAGE_S, deliver)

    def _work(self) -> None:
        if self._stepping:
            self.scheduler.admit()
        elif step := self.scheduler.plan():
            self._stepping = True
            seconds = _step_s(step)
            self.clock.after(seconds, partial(self._commit, step, seconds))
        for event in self.scheduler.take_events():
            self._handle(event)
        if not self._report_is_due:
            self._report_is_due = True
            self.clock.after(_REPORT_S, self.report)

    def _commit(self, step: Step, seconds: float) -> None:
        rows = len(step.token_ids)
        samples = len(step.sample_rows)
        self.rows += rows
        self.busy_s += seconds
        self._stepping = False
        self.meter.step(self.clock.now, seconds, rows, samples)
        self.scheduler.commit(step, StepResult([0] * samples))
        self._work()

    def _handle(self, event: Event) -> None:
        match event:
            case Token() if event.provenance or event.finish:
                listener = self._jobs[event.request_id].listener
                if event.finish:
                    self._forget(event.request_id)
                self.report()
                self.clock.after(MESSAGE_S, partial(listener, event))
            case Token():
                pass
            case Filled():
                self._jobs[event.request_id].listener(event)
            case Admitted():
                self._admitted_at.setdefault(event.request_id, self.clock.now)
            case HandOff() if event.address == SHARED_CACHE.address:
                received = max(0, self._jobs[event.request_id].shared_blocks - event.first_block)
                self.clock.after(0, partial(self.end_hand_off, event.request_id, received))
            case HandOff():
                sender = self._prefill_workers[event.address]
                job = self._jobs[event.request_id]
                self._transfers[event.request_id] = _Transfer(event, sender, self, job.shared_blocks)
            case AbortHandOff() if transfer := self._transfers.get(event.request_id):
                self.clock.after(MESSAGE_S, transfer.end)
            case Failed():
                raise event.error

    def _forget(self, request_id: int) -> None:
        del self._jobs[request_id]
        if (admitted_at := self._admitted_at.pop(request_id, None)) is not None:
            self.meter.record_lifetime(self.clock.now, self.clock.now - admitted_at)


class _Transfer:
    """Blocks cross as they are filled. Each worker's link carries one chunk at a time."""

    def __init__(self, hand_off: HandOff, sender: Worker, receiver: Worker, shared_blocks: int) -> None:
        self._hand_off = hand_off
        self._sender = sender
        self._receiver = receiver
        self._clock = receiver.clock
        self._filled = self._sent = self._received = 0
        self._ended = False
        request = Request(
            hand_off.request_id,
            hand_off.tokens,
            goal=Goal.FILL_KV,
            prefill_source=SHARED_CACHE if shared_blocks else None,
        )
        self._clock.after(MESSAGE_S, partial(sender.add, Job(request, self._send, shared_blocks)))

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._sender.cancel(self._hand_off.request_id)
            self._receiver.end_hand_off(self._hand_off.request_id, self._received)

    def _send(self, event: Token | Filled) -> None:
        assert isinstance(event, Filled)
        self._filled += len(event.blocks)
        ready = self._filled - self._hand_off.first_block
        now = self._clock.now
        if ready > self._sent:
            start = max(now, self._sender.link_free_at, self._receiver.link_free_at)
            done = start + (ready - self._sent) * _SENT_BLOCK_S
            self._sender.link_free_at = done
            self._receiver.link_free_at = done
            self._sent = ready
            self._clock.after(done - now + MESSAGE_S, partial(self._receive, ready, now))

    def _receive(self, blocks: int, filled_at: float) -> None:
        self._received = blocks
        if blocks == len(self._hand_off.blocks):
            self._receiver.meter.transfer(self._clock.now, self._clock.now - filled_at, blocks * BLOCK_TOKENS)
            self.end()
