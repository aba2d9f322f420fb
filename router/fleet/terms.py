"""What holds for a whole request wherever its prompts go: its weights, its deadline, and whether it is let in."""

import asyncio
import math
import time

from baton.core.errors import Code, RequestError, overloaded
from baton.core.placement import Demand
from baton.router.fleet.fleet import Berth, Fleet, Requirements
from baton.router.fleet.workers import DecodeWorker
from baton.v1.inference_pb2 import Resume
from baton.v1.worker_pb2 import Naming, StartSequence


class Terms:
    def __init__(self, fleet: Fleet, deadline: float | None, resume: Resume, naming: Naming) -> None:
        self.fleet = fleet
        self.deadline = deadline  # by time.monotonic
        self.fingerprint, _, digest = resume.fingerprint.partition("+")  # the workers'; fixed by the first token
        if resume.fingerprint and digest != naming.adapter.digest:
            message = f"resume.fingerprint is of an answer that began with other weights than {naming.name!r} has now"
            raise RequestError(Code.FAILED_PRECONDITION, message, "resume.fingerprint", "ADAPTER_CHANGED")
        self._naming = naming
        self.under_way = bool(resume.choices or resume.echoed_tokens)  # from then on, no queue may refuse the request
        self.part_ahead = 1.0  # of a queue; it passes the rest, which is other tenants'
        self._numerics = ""
        self._workers: dict[DecodeWorker, None] = {}
        self._refusal: RequestError | None = None
        self._started = False

    @property
    def whole_fingerprint(self) -> str:
        """With the adapter's digest, as clients have it."""
        return f"{self.fingerprint}+{digest}" if (digest := self._naming.adapter.digest) else self.fingerprint

    def check_queue(self, berth: Berth | None) -> None:
        wait_s = berth.wait_s * self.part_ahead if berth else 0
        if 0 < (limit_s := self.fleet.config.max_queue_time) < wait_s:
            cause = f"the request would wait about {wait_s:.1f} s, and the limit is {limit_s:g} s"
            raise overloaded(cause, wait_s - limit_s)

    def place(self, demand: Demand, length: int) -> Berth | None:
        if self._refusal:
            raise self._refusal
        # Before the first token, the weights can still change, but only once no prompt is left on the old ones.
        fingerprint = self.fingerprint or next((w.fingerprint for w in self._workers if w.connected), "")
        berth = self.fleet.place(demand, Requirements(length, fingerprint, self._numerics, self._naming.rank))
        if berth:
            try:
                self.check_queue(None if self._workers or self.under_way else berth)
            except RequestError as refusal:
                self._refusal = refusal
                raise
            self._workers[berth.decode] = None
            self.fleet.note_choice(berth)
        return berth

    async def wait_for(self, demand: Demand, length: int) -> Berth:
        try:
            async with asyncio.timeout(patience_s := self.fleet.config.failover_timeout):
                while not (berth := self.place(demand, length)):
                    await self.fleet.changed()
                return berth
        except TimeoutError:
            kind = "decode worker with this answer's weights" if self.fingerprint else "decode worker"
            kind += f" for the adapter {self._naming.name!r}" if self._naming.rank else ""
            message = f"there has been no {kind} for {patience_s:g} s; try again"
            raise RequestError(Code.UNAVAILABLE, message, reason="WORKER_LOST") from None

    def limit(self, start: StartSequence) -> None:
        """The first sequence queues on behalf of the rest, which may have to wait for it."""
        if self.deadline:
            start.timeout_ms = max(1, math.ceil((self.deadline - time.monotonic()) * 1000))
        if not (self._started or self.under_way):
            start.max_queue_ms, self._started = math.ceil(self.fleet.config.max_queue_time * 1000), True

    def note_token(self, worker: DecodeWorker) -> None:
        self.under_way, self.fingerprint, self._numerics = True, worker.fingerprint, worker.identity.numerics
