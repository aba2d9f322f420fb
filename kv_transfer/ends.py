"""The two ends of a transfer, as the services see them."""

from baton.kv_transfer import grpc_transport
from baton.kv_transfer.frames import Assembler, BlockStore
from baton.kv_transfer.grpc_transport import Sender
from baton.rpc.config import WorkerConfig
from baton.rpc.status import Context
from baton.v1.kv_transfer_pb2 import TransferRequest


class Fetcher(grpc_transport.Fetcher):
    def __init__(self, store: BlockStore, config: WorkerConfig) -> None:
        super().__init__()


class Supplier:
    def __init__(self, store: BlockStore, config: WorkerConfig) -> None:
        self._store = store

    def sender(self, context: Context) -> Sender:
        return Sender(context, self._store)

    async def close(self) -> None:
        """It holds nothing but its calls."""


__all__ = ["Assembler", "Fetcher", "Sender", "Supplier", "TransferRequest"]
