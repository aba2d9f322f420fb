"""The prefill service, which takes a prompt's tokens from a decode worker and streams back their KV blocks."""

from collections.abc import Sequence

import grpc

from baton.core.errors import RequestError
from baton.core.layout import Rank
from baton.core.request import Event, Failed, Filled, Load
from baton.engine.startup import LoadedEngine
from baton.kv_transfer.layouts import ranks_to_proto
from baton.kv_transfer.server import TransferServer
from baton.prefill_service.leases import LeaseService
from baton.prefill_service.pins import PinnedPrompts
from baton.prefill_service.requests import check_request, has_box, requested_view
from baton.rpc.config import WorkerConfig
from baton.rpc.reports import Reporter, Subscriber
from baton.rpc.send_queue import SendQueue
from baton.rpc.status import Context, headers_of, reporting_errors
from baton.telemetry.spans import Span
from baton.v1.kv_transfer_pb2 import TransferRequest
from baton.v1.kv_transfer_pb2_grpc import add_KvTransferServiceServicer_to_server
from baton.v1.ranks_pb2_grpc import add_LeaseServiceServicer_to_server
from baton.v1.worker_pb2 import WatchRequest, WatchResponse
from baton.v1.worker_pb2_grpc import add_PrefillServiceServicer_to_server


class PrefillService:
    grpc_service_names: tuple[str, ...] = ("baton.v1.PrefillService", "baton.v1.KvTransferService")
    generates_tokens = False
    fatal_errors = ()

    def __init__(
        self, loaded: LoadedEngine, server: grpc.aio.Server, config: WorkerConfig, ranks: Sequence[Rank] = ()
    ) -> None:
        self.reporter = Reporter(loaded.identity, loaded.engine.config)
        self._identity = loaded.identity
        self._stores = {loaded.draft.fingerprint: loaded.draft.store} if loaded.draft else {}
        self._stores[loaded.identity.fingerprint] = loaded.store
        self._transfers = TransferServer(loaded.store, config)
        self._pins = PinnedPrompts(loaded)
        add_PrefillServiceServicer_to_server(self, server)
        add_KvTransferServiceServicer_to_server(self, server)
        self._ranks = ranks_to_proto(ranks) if ranks else []
        if ranks:
            self.grpc_service_names += ("baton.v1.LeaseService",)
            add_LeaseServiceServicer_to_server(LeaseService(self._pins, self._check, config.peer_timeout), server)

    @property
    def in_use(self) -> bool:
        """Whether a drain must still wait."""
        return self.reporter.has_subscribers or bool(self._pins)

    async def Transfer(self, _requests: object, context: Context) -> None:
        async with reporting_errors(context):
            with Span("prefill", headers_of(context)) as span:
                sender = self._transfers.sender(context)
                request = await sender.read_request()
                self._check(request)
                span.set_attributes({"baton.tokens": len(request.tokens), "baton.first_block": request.first_block})
                store = self._stores[request.fingerprint]
                # The leader holds all of a draft model's KV.
                is_sharded = self._ranks and request.fingerprint == self._identity.fingerprint
                if is_sharded and not has_box(request, store):
                    await sender.redirect(self._ranks)
                    return
                view = requested_view(request, store)
                with self._pins.holding(request, sender.offer):
                    await sender.send(request, view)

    async def Watch(self, request: WatchRequest, context: Context) -> None:
        async with reporting_errors(context):
            await self.reporter.serve(Subscriber(SendQueue(WatchResponse), request.heartbeat_ms), context)

    def on_events(self, events: list[Event], load: Load) -> None:
        self.reporter.on_events(events, load)
        for event in events:
            if isinstance(event, Filled):
                self._pins.publish(event.request_id, event.blocks)
            elif isinstance(event, Failed):
                self._pins.publish(event.request_id, event.error)

    def set_stuck(self, stuck: bool) -> None:
        """A stuck engine fails the transfers too, since their heartbeats would otherwise keep the callers waiting."""
        self.reporter.set_stuck(stuck)
        try:
            self.reporter.check_alive()
        except RequestError as error:
            self._pins.fail_all(error)

    async def close(self) -> None:
        await self._transfers.close()

    def _check(self, request: TransferRequest) -> None:
        self.reporter.check_alive()
        check_request(request, self._identity, self._stores)
