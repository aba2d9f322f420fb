"""The process that `benchmarks.transfer.measure` fetches from: a pool of SmolLM2-135M's KV, and two plainer sources."""

import asyncio
import socket
import threading
from multiprocessing.connection import Connection

import grpc
import torch
import uvloop

from baton.core.blocks import BLOCK_TOKENS
from baton.engine.store import PoolStore
from baton.kernels import native
from baton.kernels.cpu import CpuKernels
from baton.kernels.protocol import Kernels, KvShape
from baton.kernels.reference import ReferenceKernels
from baton.kernels.shared_memory import SharedMemory, create_file
from baton.kv_transfer.server import TransferServer
from baton.rpc.config import WorkerConfig
from baton.rpc.server import Server
from baton.rpc.status import Context
from baton.v1.kv_transfer_pb2_grpc import add_KvTransferServiceServicer_to_server

SHAPE = KvShape(layers=30, heads=3, block_tokens=BLOCK_TOKENS, head_dim=64, dtype=torch.float16)
BLOCKS = 512
PIECE_BYTES = 1 << 20
PIECES = BLOCKS * SHAPE.block_bytes // PIECE_BYTES


def random_pool() -> PoolStore:
    """Returns a KV pool whose random content is the same in every process."""
    torch.set_num_threads(1)  # as in a worker
    builds = native.builds()
    kernels: Kernels = CpuKernels(builds[0], 1, SharedMemory(create_file())) if builds else ReferenceKernels()
    cache = kernels.kv_cache(SHAPE, BLOCKS)
    cache.data.view(torch.int64).random_(generator=torch.Generator().manual_seed(0))
    return PoolStore(kernels, cache)


class _Service:
    """A prefill service that has every block in its cache."""

    def __init__(self, transport: str) -> None:
        self._store = random_pool()
        self._transfers = TransferServer(self._store, WorkerConfig(kv_transport=transport))
        self._piece = b"k" * PIECE_BYTES

    async def Transfer(self, _requests: object, context: Context) -> None:
        sender = self._transfers.sender(context)
        request = await sender.read_request()
        sender.offer(range(BLOCKS))
        await sender.send(request, self._store)

    async def bare_frames(self, _request: bytes, context: Context) -> None:
        for _ in range(PIECES):
            await context.write(self._piece)

    def raw_socket(self, listener: socket.socket) -> None:
        while True:
            with listener.accept()[0] as connection:
                for _ in range(PIECES):
                    connection.sendall(self._piece)


def serve(parent: Connection, transport: str) -> None:
    """Reports its gRPC and socket addresses, and serves until the parent hangs up."""

    async def run() -> None:
        service = _Service(transport)
        server = Server("127.0.0.1", 0)
        listener = socket.create_server(("127.0.0.1", 0))
        add_KvTransferServiceServicer_to_server(service, server.grpc)
        bare: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_stream_rpc_method_handler(service.bare_frames)
        server.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", {"Frames": bare})])
        threading.Thread(target=service.raw_socket, args=(listener,), daemon=True).start()
        await server.start([])
        parent.send((server.address, listener.getsockname()))
        await asyncio.to_thread(parent.poll, None)
        await server.stop()

    uvloop.run(run())
