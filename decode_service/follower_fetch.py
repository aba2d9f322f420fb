"""The leader's end of FillService.Fill."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import TypeAlias

import grpc

from baton.kv_transfer.frames import TransferError
from baton.rpc.cluster import Cluster
from baton.rpc.config import HEARTBEATS_PER_TIMEOUT
from baton.rpc.silence import silence_timeout
from baton.v1.kv_transfer_pb2 import TransferRequest
from baton.v1.ranks_pb2 import FillRequest, FillResponse
from baton.v1.ranks_pb2_grpc import FillServiceStub

_Call: TypeAlias = "grpc.aio.StreamStreamCall[FillRequest, FillResponse]"


class FollowerFetch:
    """Like a ShardFetch, but another process writes it. So it has stopped only when that process has said so."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        cluster: Cluster,
        peer_timeout_s: float,
        request: TransferRequest,
        blocks: Sequence[int],
    ) -> None:
        self.received = 0
        self.may_be_writing = False
        self._stub = FillServiceStub(channel)
        self._cluster = cluster
        self._peer_timeout_s = peer_timeout_s
        self._order = FillRequest(transfer=request, blocks=blocks, heartbeat_s=peer_timeout_s / HEARTBEATS_PER_TIMEOUT)

    async def fetch(self, address: str, timeout_s: float | None, authority: str) -> float:
        """If this is cancelled, it stops the follower and waits for it."""
        self._order.MergeFrom(FillRequest(address=address, timeout_s=timeout_s, authority=authority))
        self.may_be_writing, stop = True, asyncio.Event()
        hearing = asyncio.create_task(self._hear_outcome(stop))
        try:
            await asyncio.wait([hearing])
        finally:
            stop.set()
            if outcome := await hearing:
                self.received, self.may_be_writing = outcome.received, False
        if not outcome or outcome.error:
            raise TransferError(outcome.error if outcome else "a rank of this worker does not answer")
        return outcome.added_ms

    async def _hear_outcome(self, stop: asyncio.Event) -> FillResponse | None:
        # A follower may begin to listen a moment after its leader.
        call = self._stub.Fill(wait_for_ready=True, metadata=self._cluster.metadata())
        telling = asyncio.create_task(self._tell(call, stop))
        try:
            with contextlib.suppress(TimeoutError, grpc.aio.AioRpcError):
                async with silence_timeout(self._peer_timeout_s) as silence:
                    while isinstance(response := await call.read(), FillResponse):
                        if response.stopped:
                            return response
                        silence.reset()
            return None
        finally:
            telling.cancel()
            call.cancel()

    async def _tell(self, call: _Call, stop: asyncio.Event) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # reading will show that it ended
            await call.write(self._order)
            await stop.wait()
            await call.done_writing()
