"""The decode service: takes sequences from routers, fetches the blocks that they lack, and streams their tokens."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterable
from dataclasses import dataclass, field

import grpc

from baton.core.errors import RequestError
from baton.core.request import AbortHandOff, Event, HandOff, Load, Refused, Token
from baton.engine.assembly import LoadedEngine
from baton.kv_transfer.frames import Assembler
from baton.kv_transfer.grpc_transport import Fetcher
from baton.rpc import wire
from baton.rpc.outbox import Outbox
from baton.rpc.status import Context
from baton.v1.worker_pb2 import DecodeRequest, DecodeResponse, StartSequence
from baton.v1.worker_pb2_grpc import add_DecodeServiceServicer_to_server

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Router:
    """One router's call. Routers number their sequences independently, so the engine gets ids of our own."""

    outbox: Outbox[DecodeResponse] = field(default_factory=lambda: Outbox(DecodeResponse))
    request_ids: dict[int, int] = field(default_factory=dict)  # by sequence id

    def fail(self, sequence_id: int, error: RequestError) -> None:
        self.outbox.edit().failures.add(id=sequence_id, code=error.code.value, message=error.message)


class DecodeService:
    names = ("baton.v1.DecodeService",)
    samples = True

    def __init__(self, loaded: LoadedEngine, server: grpc.aio.Server) -> None:
        self._loaded = loaded
        self._info = wire.encode_identity(loaded.identity)
        self._load = Load()
        self._request_ids = itertools.count()
        self._routers: set[_Router] = set()
        self._owners: dict[int, tuple[_Router, int]] = {}  # request id to its router and sequence id
        self._fetcher = Fetcher()
        self._hand_offs: dict[int, asyncio.Task[None]] = {}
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
                    self._cancel(router, sequence_id)
        finally:
            self._routers.remove(router)
            for sequence_id in list(router.request_ids):
                self._cancel(router, sequence_id)
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def on_events(self, events: list[Event], load: Load) -> None:
        for event in events:
            match event:
                case Token() | Refused():
                    self._report(event)
                case HandOff():
                    self._start_hand_off(event)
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
        self._cancel(router, start.id)  # a repeated id replaces its sequence rather than orphaning it
        try:
            request = wire.decode_request(start, next(self._request_ids), self._loaded.identity)
        except RequestError as error:
            router.fail(start.id, error)
            return
        router.request_ids[start.id] = request.id
        self._owners[request.id] = (router, start.id)
        self._loaded.engine.add(request)

    def _cancel(self, router: _Router, sequence_id: int) -> None:
        if (request_id := router.request_ids.pop(sequence_id, None)) is not None:
            del self._owners[request_id]
            self._loaded.engine.cancel(request_id)

    def _report(self, event: Token | Refused) -> None:
        if event.request_id not in self._owners:
            return  # cancelled meanwhile
        router, sequence_id = self._owners[event.request_id]
        if isinstance(event, Token):
            router.outbox.edit().tokens.append(wire.encode_token(event, sequence_id))
        else:
            router.fail(sequence_id, event.error)
        if isinstance(event, Refused) or event.finish:
            del self._owners[event.request_id], router.request_ids[sequence_id]

    def _start_hand_off(self, hand_off: HandOff) -> None:
        loaded = self._loaded
        assembler = Assembler(loaded.store, loaded.identity.fingerprint, hand_off.first_block, hand_off.blocks)

        def end(task: asyncio.Task[None]) -> None:
            del self._hand_offs[hand_off.request_id]
            loaded.engine.end_hand_off(hand_off.request_id, assembler.received)
            if not task.cancelled() and task.exception() and not assembler.complete:
                log.warning(
                    "the transfer from %r broke after %d of %d blocks, so the rest is computed here: %s",
                    *(hand_off.address, assembler.received, len(hand_off.blocks), task.exception()),
                )

        task = asyncio.create_task(self._fetcher.fetch(hand_off.address, hand_off.tokens, assembler))
        self._hand_offs[hand_off.request_id] = task
        task.add_done_callback(end)
