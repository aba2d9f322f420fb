"""The decode service: takes sequences from routers, fetches the blocks that they lack, and streams their tokens."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterable
from dataclasses import dataclass, field, replace

import grpc

from baton.core.errors import RequestError
from baton.core.request import AbortHandOff, Admitted, Event, Failed, HandOff, Load, Request, Token
from baton.engine.assembly import LoadedEngine
from baton.kv_transfer.ends import Fetcher
from baton.kv_transfer.frames import Assembler
from baton.rpc import wire
from baton.rpc.config import WorkerConfig
from baton.rpc.outbox import Outbox
from baton.rpc.status import Context
from baton.v1.inference_pb2 import Timing
from baton.v1.kv_transfer_pb2 import TransferRequest
from baton.v1.worker_pb2 import DecodeRequest, DecodeResponse, StartSequence
from baton.v1.worker_pb2_grpc import add_DecodeServiceServicer_to_server

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Router:
    """One router's call. Routers number their sequences independently, so the engine gets ids of our own."""

    outbox: Outbox[DecodeResponse] = field(default_factory=lambda: Outbox(DecodeResponse))
    jobs: "dict[int, _Job]" = field(default_factory=dict)  # by sequence id

    def fail(self, sequence_id: int, error: RequestError) -> None:
        failure = {"code": error.code.value, "message": error.message, "field": error.field}
        self.outbox.edit(len(error.message)).failures.add(id=sequence_id, **failure)


@dataclass(eq=False)
class _Job:
    """A request, whom it is for, and its times up to the first token."""

    request: Request
    router: _Router
    sequence_id: int
    compiling: asyncio.Task[None] | None = None
    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0
    transfer_ms: float = 0

    def timing(self) -> Timing:
        queue_ms, since_ms = (self.admitted - self.arrived) * 1000, (time.monotonic() - self.admitted) * 1000
        return Timing(queue_ms=queue_ms, prefill_ms=since_ms - self.transfer_ms, transfer_ms=self.transfer_ms)


class DecodeService:
    names = ("baton.v1.DecodeService",)
    samples = True

    def __init__(self, loaded: LoadedEngine, server: grpc.aio.Server, config: WorkerConfig) -> None:
        self._loaded = loaded
        self._info = wire.encode_identity(loaded.identity)
        self._load = Load()
        self._request_ids = itertools.count()
        self._routers: set[_Router] = set()
        self._jobs: dict[int, _Job] = {}  # by request id
        self._fetcher = Fetcher(loaded.store, config)
        self._hand_offs: dict[int, asyncio.Task[float]] = {}
        add_DecodeServiceServicer_to_server(self, server)

    async def Decode(self, requests: AsyncIterable[DecodeRequest], context: Context) -> None:
        router = _Router()
        router.outbox.edit().worker.CopyFrom(self._info)
        self._routers.add(router)
        writer = asyncio.create_task(self._write(router, context))
        try:
            async for request in requests:
                for start in request.starts:
                    self._start(router, start)
                for sequence_id in request.cancels:
                    self._end(router, sequence_id)
        finally:
            self._routers.remove(router)
            for sequence_id in list(router.jobs):
                self._end(router, sequence_id)
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def on_events(self, events: list[Event], load: Load) -> None:
        for event in events:
            job = self._jobs.get(event.request_id)  # none if it was cancelled meanwhile
            match event:
                case Token() if job:
                    self._report(job, event)
                case Admitted() if job:
                    job.admitted = job.admitted or time.monotonic()
                case Failed() if job:
                    self._fail(job, event.error)
                case HandOff() if job:
                    self._start_hand_off(job, event)
                case HandOff():
                    self._loaded.engine.end_hand_off(event.request_id, 0)
                case AbortHandOff() if task := self._hand_offs.get(event.request_id):
                    task.cancel()
        if load != self._load:
            self._load = load
            for router in self._routers:
                router.outbox.edit()

    async def close(self) -> None:
        await self._fetcher.close()

    async def _write(self, router: _Router, context: Context) -> None:
        while True:
            response = await router.outbox.take()
            response.load.CopyFrom(wire.encode_load(self._load))
            await context.write(response)

    def _start(self, router: _Router, start: StartSequence) -> None:
        self._end(router, start.id)  # a repeated id replaces its sequence rather than orphaning it
        try:
            request = wire.decode_request(start, next(self._request_ids), self._loaded.identity)
        except RequestError as error:
            router.fail(start.id, error)
            return
        job = router.jobs[start.id] = self._jobs[request.id] = _Job(request, router, start.id)
        if start.grammar:
            job.compiling = asyncio.create_task(self._add_constrained(job, start.grammar))
        else:
            self._loaded.engine.add(request)

    async def _add_constrained(self, job: _Job, grammar: str) -> None:
        request = job.request
        generated = request.tokens[len(request.tokens) - request.generated :]
        try:
            matcher = await asyncio.wrap_future(self._loaded.grammars.start(grammar, generated))
        except RequestError as error:
            self._fail(job, error)
        else:
            self._loaded.engine.add(replace(request, grammar=matcher))

    def _end(self, router: _Router, sequence_id: int) -> None:
        if job := router.jobs.pop(sequence_id, None):
            del self._jobs[job.request.id]
            if job.compiling:
                job.compiling.cancel()
            self._loaded.engine.cancel(job.request.id)

    def _fail(self, job: _Job, error: RequestError) -> None:
        job.router.fail(job.sequence_id, error)
        self._end(job.router, job.sequence_id)

    def _report(self, job: _Job, token: Token) -> None:
        message = wire.encode_token(token, job.sequence_id)
        if token.provenance:
            message.timing.CopyFrom(job.timing())
        job.router.outbox.edit(message.ByteSize()).tokens.append(message)
        if token.finish:
            self._end(job.router, job.sequence_id)

    def _start_hand_off(self, job: _Job, hand_off: HandOff) -> None:
        loaded = self._loaded
        assembler = Assembler(loaded.store, loaded.identity.fingerprint, hand_off.first_block, hand_off.blocks)
        request = TransferRequest(
            fingerprint=loaded.identity.fingerprint,
            tokens=hand_off.tokens,
            first_block=hand_off.first_block,
            cache_salt=job.request.cache_salt,
            priority=job.request.priority,
        )

        def end(task: asyncio.Task[float]) -> None:
            del self._hand_offs[hand_off.request_id]
            loaded.engine.end_hand_off(hand_off.request_id, assembler.received)
            if task.cancelled():
                return
            if not task.exception():
                job.transfer_ms += task.result()
            elif not assembler.complete:
                log.warning(
                    "the transfer from %r broke after %d of %d blocks, so the rest is computed here: %s",
                    *(hand_off.address, assembler.received, len(hand_off.blocks), task.exception()),
                )

        task = asyncio.create_task(self._fetcher.fetch(hand_off.address, request, assembler, None))
        self._hand_offs[hand_off.request_id] = task
        task.add_done_callback(end)
