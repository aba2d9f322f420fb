"""Both ends of LeaseService.Lease, by which a follower has its leader pin the blocks that it reads.

A follower whose process is paused cannot know that its call has ended. So it goes by its own clock, and the leader
keeps the blocks for as long as it promised.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import grpc

from baton.core.errors import Code, RequestError, invalid
from baton.prefill_service.pins import PinnedPrompts, Reader, Update
from baton.rpc import wire
from baton.rpc.cluster import Cluster
from baton.rpc.config import HEARTBEATS_PER_TIMEOUT
from baton.rpc.silence import silence_timeout, wait_for_caller
from baton.rpc.status import Context, reporting_errors
from baton.v1.kv_transfer_pb2 import TransferRequest
from baton.v1.ranks_pb2 import LeaseRequest, LeaseResponse
from baton.v1.ranks_pb2_grpc import LeaseServiceStub

# A follower relies on only this much of a lease's term, since clocks drift apart and a timer may fire early.
_SAFE_FRACTION = 0.9
_Call: TypeAlias = "grpc.aio.StreamStreamCall[LeaseRequest, LeaseResponse]"


class LeaseService:
    """The leader's end, which pins blocks for its followers."""

    def __init__(self, pins: PinnedPrompts, check: Callable[[TransferRequest], None], term_s: float) -> None:
        self._pins = pins
        self._check = check
        self._term_s = term_s

    async def Lease(self, _requests: object, context: Context) -> None:
        responses: asyncio.Queue[LeaseResponse] = asyncio.Queue()
        pinned_until = 0.0  # by this process's clock
        follower_until_s = 0.0  # by the follower's clock

        async def write() -> None:
            while True:
                response = await responses.get()
                response.until_s = follower_until_s
                await context.write(response)

        async with reporting_errors(context):
            request = await wait_for_caller(context.read(), self._term_s)
            if not isinstance(request, LeaseRequest):
                raise invalid("transfer", "is missing")
            self._check(request.transfer)
            writer = asyncio.create_task(write())
            pin = contextlib.ExitStack()
            pin.enter_context(
                self._pins.holding(request.transfer, lambda update: responses.put_nowait(_encode(update)))
            )
            try:
                while isinstance(request, LeaseRequest) and not request.release:
                    pinned_until = time.monotonic() + self._term_s
                    follower_until_s = request.now_s + self._term_s * _SAFE_FRACTION
                    responses.put_nowait(LeaseResponse())
                    request = await wait_for_caller(context.read(), self._term_s)
                if isinstance(request, LeaseRequest):
                    pinned_until = 0  # the follower has released the blocks
            finally:
                asyncio.get_running_loop().call_later(max(0, pinned_until - time.monotonic()), pin.close)
                writer.cancel()
                await asyncio.gather(writer, return_exceptions=True)


def _encode(update: Update) -> LeaseResponse:
    if isinstance(update, RequestError):
        return LeaseResponse(failure=wire.failure_to_proto(update, 0))
    return LeaseResponse(blocks=update)


class LeaseClient:
    """A follower's end, which leases the blocks of each Transfer call that it serves."""

    def __init__(self, leader_address: str, cluster: Cluster, peer_timeout_s: float) -> None:
        self._cluster = cluster
        self._channel = cluster.channel_to_rank(leader_address)
        self._peer_timeout_s = peer_timeout_s
        self._calls: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def holding(self, request: TransferRequest, reader: Reader) -> Iterator[Callable[[], None]]:
        """Works like `PinnedPrompts.holding`, but yields a check, which must pass after each read of the blocks."""
        stub = LeaseServiceStub(self._channel)
        lease = _Lease(stub.Lease(wait_for_ready=True, metadata=self._cluster.metadata()), self._peer_timeout_s)
        call = asyncio.create_task(lease.keep(request, reader))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            yield lease.check
        finally:
            lease.released.set()

    async def close(self) -> None:
        await self._channel.close()
        await asyncio.gather(*self._calls, return_exceptions=True)


class _Lease:
    def __init__(self, call: _Call, peer_timeout_s: float) -> None:
        self.released = asyncio.Event()
        self._call = call
        self._peer_timeout_s = peer_timeout_s
        self._until_s = 0.0

    def check(self) -> None:
        if time.monotonic() >= self._until_s:
            raise RequestError(Code.UNAVAILABLE, "a rank's lease on the blocks ran out")

    async def keep(self, request: TransferRequest, reader: Reader) -> None:
        """Renews the lease until it is released, and passes the leader's updates to `reader`."""
        renewing = asyncio.create_task(self._renew(request))
        cause = "it ended the call"
        try:
            async with silence_timeout(self._peer_timeout_s) as silence:
                while isinstance(response := await self._call.read(), LeaseResponse):
                    silence.reset()
                    self._until_s = response.until_s
                    if response.blocks:
                        reader(list(response.blocks))
                    if response.HasField("failure"):
                        reader(wire.failure_from_proto(response.failure))
        except TimeoutError:
            cause = f"it was silent for {self._peer_timeout_s:g} s"
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        finally:
            renewing.cancel()
            self._call.cancel()
        reader(RequestError(Code.UNAVAILABLE, f"a rank has no blocks from its leader: {cause}"))

    async def _renew(self, request: TransferRequest) -> None:
        # `keep` reports a broken call when its read fails.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._call.write(LeaseRequest(transfer=request, now_s=time.monotonic()))
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.released.wait(), self._peer_timeout_s / HEARTBEATS_PER_TIMEOUT)
                    break
                await self._call.write(LeaseRequest(now_s=time.monotonic()))
            await self._call.write(LeaseRequest(release=True))
