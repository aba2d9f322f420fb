"""The service of a prefill worker's follower rank, which sends its own layers and heads of the computed blocks."""

import grpc

from baton.engine.startup import LoadedRank
from baton.kv_transfer.server import TransferServer
from baton.prefill_service.leases import LeaseClient
from baton.prefill_service.requests import check_request, requested_view
from baton.rpc.cluster import Cluster
from baton.rpc.config import WorkerConfig
from baton.rpc.status import Context, reporting_errors
from baton.v1.kv_transfer_pb2_grpc import add_KvTransferServiceServicer_to_server


class PrefillRank:
    grpc_service_names = ("baton.v1.KvTransferService",)

    def __init__(self, loaded: LoadedRank, server: grpc.aio.Server, config: WorkerConfig, leader_address: str) -> None:
        self._identity = loaded.identity
        self._store = loaded.store
        self._transfers = TransferServer(loaded.store, config)
        self._leases = LeaseClient(leader_address, Cluster(config), config.peer_timeout)
        add_KvTransferServiceServicer_to_server(self, server)

    async def Transfer(self, _requests: object, context: Context) -> None:
        async with reporting_errors(context):
            sender = self._transfers.sender(context)
            request = await sender.read_request()
            check_request(request, self._identity, {self._identity.fingerprint: self._store})
            view = requested_view(request, self._store)
            with self._leases.holding(request, sender.offer) as check_lease:
                await sender.send(request, view, check_lease)

    async def close(self) -> None:
        await self._leases.close()
        await self._transfers.close()
