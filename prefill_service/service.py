"""The prefill service: tokens in, KV blocks out."""

import itertools

import grpc

from baton.core.blocks import BLOCK_TOKENS
from baton.core.errors import Code, RequestError, invalid
from baton.core.request import Event, Failed, Filled, Load, Request
from baton.engine.assembly import LoadedEngine
from baton.kv_transfer.ends import Sender, Supplier
from baton.rpc import wire
from baton.rpc.config import WorkerConfig
from baton.rpc.outbox import Outbox
from baton.rpc.status import Context, reporting_errors
from baton.v1.kv_transfer_pb2 import TransferRequest
from baton.v1.kv_transfer_pb2_grpc import add_KvTransferServiceServicer_to_server
from baton.v1.worker_pb2 import WatchRequest, WatchResponse
from baton.v1.worker_pb2_grpc import add_PrefillServiceServicer_to_server


class PrefillService:
    names = ("baton.v1.PrefillService", "baton.v1.KvTransferService")
    samples = False

    def __init__(self, loaded: LoadedEngine, server: grpc.aio.Server, config: WorkerConfig) -> None:
        self._loaded = loaded
        self._info = wire.encode_identity(loaded.identity)
        self._load = Load()
        self._request_ids = itertools.count()
        self._supplier = Supplier(loaded.store, config)
        self._senders: dict[int, Sender] = {}
        self._watchers: set[Outbox[WatchResponse]] = set()
        add_PrefillServiceServicer_to_server(self, server)
        add_KvTransferServiceServicer_to_server(self, server)

    async def Transfer(self, _requests: object, context: Context) -> None:
        async with reporting_errors(context):
            sender = self._supplier.sender(context)
            request = await sender.read_request()
            self._check(request)
            request_id = next(self._request_ids)
            self._senders[request_id] = sender
            self._loaded.engine.add(
                Request(
                    request_id,
                    list(request.tokens),
                    max_tokens=0,
                    cache_salt=request.cache_salt,
                    priority=request.priority,
                )
            )
            try:
                await sender.send(request, len(request.tokens) // BLOCK_TOKENS)
            finally:
                del self._senders[request_id]
                self._loaded.engine.cancel(request_id)  # unpins the blocks, which stay as cache

    async def Watch(self, _request: WatchRequest, context: Context) -> None:
        outbox = Outbox(WatchResponse)
        outbox.edit().worker.CopyFrom(self._info)
        self._watchers.add(outbox)
        try:
            while True:
                response = await outbox.take()
                response.load.CopyFrom(wire.encode_load(self._load))
                await context.write(response)
        finally:
            self._watchers.remove(outbox)

    def on_events(self, events: list[Event], load: Load) -> None:
        for event in events:
            if isinstance(event, Filled | Failed) and (sender := self._senders.get(event.request_id)):
                sender.offer(event.blocks if isinstance(event, Filled) else event.error)
        if load != self._load:
            self._load = load
            for outbox in self._watchers:
                outbox.edit()

    async def close(self) -> None:
        await self._supplier.close()

    def _check(self, request: TransferRequest) -> None:
        identity = self._loaded.identity
        if request.fingerprint != identity.fingerprint:
            raise RequestError(Code.FAILED_PRECONDITION, "this prefill worker has other weights or another --dtype")
        identity.check_fits(request.tokens, 0)
        if len(request.tokens) % BLOCK_TOKENS or request.first_block >= len(request.tokens) // BLOCK_TOKENS:
            raise invalid("tokens", f"must be whole blocks of {BLOCK_TOKENS}, and reach past first_block")
