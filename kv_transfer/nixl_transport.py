"""The NIXL transport: payloads wait in the sender's staging memory, and the receiver reads them into its own.

No read ever targets a pool. So pools may differ in layout, and a read that cannot be stopped ties up one slot, not
the blocks that it was meant for.
"""

import asyncio
import logging
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from baton.kv_transfer.frames import Assembler, BlockStore, checksum, layers_of, payload_bytes
from baton.kv_transfer.nixl_agent import Agent, NixlError, Read
from baton.kv_transfer.staging import StagingBuffer
from baton.rpc.config import WorkerConfig
from baton.v1.kv_transfer_pb2 import KvFrame, NixlAgent

log = logging.getLogger(__name__)

_READS_PER_PEER = 2  # the limit means that a frozen peer cannot tie up every slot
_EAGER_S = 0.002  # NIXL's thread waits this long for a read to end, since the event loop's timers are too coarse
_MIN_POLL_S = 0.001
_MAX_POLL_S = 0.1


class NixlTransport:
    """One rank's NIXL agent and staging memory, for sending or receiving parcels."""

    def __init__(self, store: BlockStore) -> None:
        self.staging = StagingBuffer(store)
        self._thread = ThreadPoolExecutor(1, "baton-nixl")
        if store.device.type == "cuda":
            self._thread.submit(torch.cuda.set_device, store.device).result()  # UCX needs a current CUDA context
        self._agent = self._thread.submit(Agent, self.staging.memory).result()
        self.description = self._agent.description
        self._read_limits: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._copies: set[asyncio.Task[None]] = set()

    def stage_parcel(self, store: BlockStore, frame: KvFrame, blocks: Sequence[int], slot: Tensor) -> None:
        """Copies a frame's KV to a slot, and points the header at it. The parcel is valid while the slot is held."""
        payload = slot[: payload_bytes(store, frame)]
        store.gather(blocks, layers_of(store, frame), payload)
        frame.parcel.address = payload.data_ptr()
        frame.parcel.size = len(payload)
        frame.checksum = checksum(frame, self.staging.sums(payload))

    async def read_parcel(self, source: NixlAgent, frame: KvFrame, assembler: Assembler) -> None:
        """If this is cancelled, the read goes on and keeps its slot until it ends, but no block is written."""
        assembler.check(frame, frame.parcel.size)
        if frame.parcel.size > self.staging.slot_bytes:
            raise NixlError("a parcel is larger than was asked for")
        slot, give_back = await self._take_slot(source.name)
        payload = slot[: frame.parcel.size]
        copy = asyncio.create_task(self._copy(source, frame.parcel.address, payload))
        self._copies.add(copy)
        copy.add_done_callback(self._copies.discard)
        try:
            await asyncio.wait([copy])  # unlike `await copy`, this does not pass a cancellation on
            copy.result()
            assembler.accept_parcel(frame, payload, self.staging.sums(payload))
        finally:
            copy.add_done_callback(give_back)

    async def close(self) -> None:
        for copy in self._copies:
            copy.cancel()
        await asyncio.gather(*self._copies, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def _take_slot(self, peer: str) -> tuple[Tensor, Callable[[asyncio.Task[None]], None]]:
        read_limit = self._read_limits.setdefault(peer, asyncio.Semaphore(_READS_PER_PEER))
        await read_limit.acquire()
        try:
            slot = await self.staging.take()
        except asyncio.CancelledError:
            read_limit.release()
            raise

        def give_back(copy: asyncio.Task[None]) -> None:
            if not copy.cancelled():  # only `close` cancels a copy, and its read may still be going on
                copy.exception()  # this keeps asyncio from logging the failure of an abandoned read
                self.staging.give_back(slot)
                read_limit.release()

        return slot, give_back

    async def _copy(self, source: NixlAgent, address: int, payload: Tensor) -> None:
        def start() -> Read | None:
            read = self._agent.start_read(source, address, payload)
            return None if self._agent.has_ended(read, _EAGER_S) else read

        loop = asyncio.get_running_loop()
        read = await loop.run_in_executor(self._thread, start)
        if read:
            pause_s = _MIN_POLL_S
            while not await loop.run_in_executor(self._thread, self._agent.has_ended, read, 0):
                await asyncio.sleep(pause_s)
                pause_s = min(_MAX_POLL_S, pause_s * 1.1)


def open_nixl(store: BlockStore, config: WorkerConfig) -> NixlTransport | None:
    """Returns None if NIXL is not asked for, or cannot start."""
    if config.kv_transport != "nixl":
        return None
    try:
        return NixlTransport(store)
    except NixlError as error:
        log.warning("NIXL cannot start, so KV moves over gRPC: %s; NIXL_LOG_LEVEL=WARN tells more", error)
    except torch.OutOfMemoryError:
        log.warning("NIXL's staging memory does not fit, so KV moves over gRPC; lower --gpu-memory-utilization")
    return None
