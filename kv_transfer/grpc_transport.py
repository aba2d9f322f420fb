"""Both ends of KvTransferService.Transfer. Each gives up on a peer that makes no progress."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import grpc

from baton.core.errors import Code, RequestError
from baton.kv_transfer.frames import Assembler, BlockStore, TransferError, cut_frames
from baton.rpc.channels import open_channel
from baton.rpc.status import Context
from baton.v1.kv_transfer_pb2 import TransferRequest, TransferResponse
from baton.v1.kv_transfer_pb2_grpc import KvTransferServiceStub

T = TypeVar("T")

HEARTBEAT_S = 2.0
PROGRESS_DEADLINE_S = 10.0


class Fetcher:
    """The decode worker's end."""

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}

    async def fetch(self, address: str, request: TransferRequest, into: Assembler, timeout_s: float | None) -> float:
        """Returns the milliseconds that moving the blocks added to computing them.

        Blocks are written between awaits, so once this has ended or been cancelled, the copy has stopped.
        """
        began = time.monotonic()
        if address not in self._channels:
            self._channels[address] = open_channel(address)
        call = KvTransferServiceStub(self._channels[address]).Transfer(timeout=timeout_s)
        try:
            async with asyncio.timeout(PROGRESS_DEADLINE_S) as deadline:
                await call.write(request)
                while not into.complete:
                    deadline.reschedule(asyncio.get_running_loop().time() + PROGRESS_DEADLINE_S)
                    if (response := await call.read()) is grpc.aio.EOF:
                        raise TransferError("the stream ended early")
                    if response.HasField("frame"):
                        into.accept(response.frame)
                await call.done_writing()
                await call.code()
                return max(0.0, (time.monotonic() - began) * 1000 - float(response.ready_ms))
        except TimeoutError as error:
            raise TransferError(f"nothing arrived for {PROGRESS_DEADLINE_S:g} s") from error
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:  # the latter if it ended before the write
            raise TransferError(await call.details()) from error
        finally:
            call.cancel()

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))


class Sender:
    """The prefill worker's end of one call."""

    def __init__(self, context: Context, store: BlockStore) -> None:
        self._context = context
        self._store = store
        self._ready: asyncio.Queue[tuple[Sequence[int] | RequestError, float]] = asyncio.Queue()
        self._began = time.monotonic()

    async def read_request(self) -> TransferRequest:
        request = await _in_time(self._context.read())
        return request if isinstance(request, TransferRequest) else TransferRequest()

    def offer(self, blocks: Sequence[int] | RequestError) -> None:
        """The sequence's next blocks are ready, or never will be."""
        self._ready.put_nowait((blocks, (time.monotonic() - self._began) * 1000))

    async def send(self, request: TransferRequest, total_blocks: int) -> None:
        """Returns once the caller has acknowledged them all."""
        offered = 0
        while offered < total_blocks:
            try:
                async with asyncio.timeout(HEARTBEAT_S):
                    blocks, ready_ms = await self._ready.get()
            except TimeoutError:
                await _in_time(self._context.write(TransferResponse()))
                continue
            if isinstance(blocks, RequestError):
                raise blocks
            unwanted = max(0, request.first_block - offered)
            for frame in cut_frames(self._store, request.fingerprint, offered + unwanted, blocks[unwanted:]):
                await _in_time(self._context.write(TransferResponse(frame=frame, ready_ms=ready_ms)))
            offered += len(blocks)
        await _in_time(self._context.read())


async def _in_time(operation: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(PROGRESS_DEADLINE_S):
            return await operation
    except TimeoutError as error:
        raise RequestError(Code.DEADLINE_EXCEEDED, f"the caller was silent for {PROGRESS_DEADLINE_S:g} s") from error
