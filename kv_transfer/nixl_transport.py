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

_READS_PER_PEER = 2  # so a frozen peer cannot tie up every slot
_EAGER_S = 0.002  # NIXL's thread waits this long for a read to end, since the event loop's timers are too coarse
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.001, 0.1


class NixlTransport:
    """One worker's end of it."""

    def __init__(self, store: BlockStore) -> None:
        self.staging = StagingBuffer(store)
        self._thread = ThreadPoolExecutor(1, "baton-nixl")
        if store.device.type == "cuda":
            self._thread.submit(torch.cuda.set_device, store.device).result()  # UCX needs a current CUDA context
        self._agent = self._thread.submit(Agent, self.staging.memory).result()
        self.description = self._agent.description
        self._turns: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._copies: set[asyncio.Task[None]] = set()

    def pack(self, store: BlockStore, frame: KvFrame, blocks: Sequence[int], slot: Tensor) -> None:
        """Give a header its parcel, which is good for as long as the caller keeps the slot."""
        payload = slot[: payload_bytes(store, frame)]
        store.gather(blocks, layers_of(store, frame), payload)
        frame.parcel.address, frame.parcel.size = payload.data_ptr(), len(payload)
        frame.checksum = checksum(frame, self.staging.sums(payload))

    async def unpack(self, source: NixlAgent, frame: KvFrame, into: Assembler) -> None:
        """If this is cancelled the read goes on, and keeps its slot to the end, but nothing comes of it."""
        into.check(frame, frame.parcel.size)
        if frame.parcel.size > self.staging.slot_bytes:
            raise NixlError("a parcel is larger than was asked for")
        slot, give_back = await self._take_slot(source.name)
        payload = slot[: frame.parcel.size]
        self._copies.add(copy := asyncio.create_task(self._copy(source, frame.parcel.address, payload)))
        copy.add_done_callback(self._copies.discard)
        try:
            await asyncio.wait([copy])  # which leaves the task alone when it is cancelled itself
            copy.result()
            into.accept_parcel(frame, payload, self.staging.sums(payload))
        finally:
            copy.add_done_callback(give_back)

    async def close(self) -> None:
        for copy in self._copies:
            copy.cancel()
        await asyncio.gather(*self._copies, return_exceptions=True)
        self._thread.shutdown(wait=False)

    async def _take_slot(self, peer: str) -> tuple[Tensor, Callable[[asyncio.Task[None]], None]]:
        turns = self._turns.setdefault(peer, asyncio.Semaphore(_READS_PER_PEER))
        await turns.acquire()
        try:
            slot = await self.staging.take()
        except asyncio.CancelledError:
            turns.release()
            raise

        def give_back(copy: asyncio.Task[None]) -> None:
            if not copy.cancelled():  # only closing cancels one, and then its read may still be going on
                copy.exception()  # an abandoned read's failure is no news
                self.staging.give_back(slot)
                turns.release()

        return slot, give_back

    async def _copy(self, source: NixlAgent, address: int, payload: Tensor) -> None:
        def start() -> Read | None:
            read = self._agent.start_read(source, address, payload)
            return None if self._agent.has_ended(read, _EAGER_S) else read

        loop = asyncio.get_running_loop()
        if read := await loop.run_in_executor(self._thread, start):
            pause_s = _FASTEST_POLL_S
            while not await loop.run_in_executor(self._thread, self._agent.has_ended, read, 0):
                await asyncio.sleep(pause_s)
                pause_s = min(_SLOWEST_POLL_S, pause_s * 1.1)


def open_nixl(store: BlockStore, config: WorkerConfig) -> NixlTransport | None:
    """None if this worker does without NIXL."""
    if config.kv_transport != "nixl":
        return None
    try:
        return NixlTransport(store)
    except NixlError as error:
        log.warning("NIXL cannot start, so KV moves over gRPC: %s; NIXL_LOG_LEVEL=WARN tells more", error)
    except torch.OutOfMemoryError:
        log.warning("NIXL's staging memory does not fit, so KV moves over gRPC; lower --gpu-memory-utilization")
    return None
