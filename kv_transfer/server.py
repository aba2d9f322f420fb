"""The prefill worker's end of KvTransferService.Transfer."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from baton.core.blocks import BLOCK_TOKENS
from baton.core.errors import RequestError, invalid
from baton.kv_transfer.frames import FRAME_BYTES, BlockStore, fill_frame, plan_frames, tokens_checksum
from baton.kv_transfer.malloc import raise_malloc_thresholds
from baton.kv_transfer.nixl_transport import NixlTransport, open_nixl
from baton.kv_transfer.staging import StagingBuffer
from baton.rpc.config import HEARTBEATS_PER_TIMEOUT, WorkerConfig
from baton.rpc.silence import wait_for_caller
from baton.rpc.status import Context
from baton.v1.kv_transfer_pb2 import Rank, TransferRequest, TransferResponse

_Offer = tuple[Sequence[int] | RequestError, float]  # and the milliseconds that it took to be ready
_Parts = Iterable[tuple[TransferResponse, Sequence[int]]]  # responses with only a header so far, and their blocks

_PARCELS_AHEAD = 3  # of their receipts, for one call
_LEAST_HEARTBEAT_S = 0.05


class TransferServer:
    def __init__(self, store: BlockStore, config: WorkerConfig) -> None:
        self._peer_timeout_s = config.peer_timeout
        self._nixl = open_nixl(store, config)
        raise_malloc_thresholds()

    def sender(self, context: Context) -> "Sender":
        return Sender(context, self._nixl, self._peer_timeout_s)

    async def close(self) -> None:
        if self._nixl:
            await self._nixl.close()


class Sender:
    """One call."""

    def __init__(self, context: Context, parcels: NixlTransport | None, peer_timeout_s: float) -> None:
        self._context = context
        self._nixl = parcels
        self._peer_timeout_s = peer_timeout_s
        self._heartbeat_s = peer_timeout_s / HEARTBEATS_PER_TIMEOUT
        self._began = time.monotonic()
        self._ready: asyncio.Queue[_Offer] = asyncio.Queue()
        self._lent: deque[Tensor] = deque()  # the slots of parcels that await their receipts
        self._parcels_held = 0  # until their receipts came
        self._found_no_slot = False  # and so sends payloads from then on
        self._check_held: Callable[[], None] | None = None

    async def read_request(self) -> TransferRequest:
        request = await wait_for_caller(self._context.read(), self._peer_timeout_s)
        return request if isinstance(request, TransferRequest) else TransferRequest()

    def offer(self, blocks: Sequence[int] | RequestError) -> None:
        """The sequence's next blocks are ready, or never will be."""
        self._ready.put_nowait((blocks, (time.monotonic() - self._began) * 1000))

    async def refer(self, ranks: Sequence[Rank]) -> None:
        await self._write(TransferResponse(ranks=ranks))

    async def send(
        self, request: TransferRequest, store: BlockStore, check_held: Callable[[], None] | None = None
    ) -> None:
        """Returns once the caller has acknowledged them all. `check_held` runs after each frame is read."""
        self._check_held = check_held
        if request.heartbeat_ms:  # it is the caller's deadline that they must meet, and that may differ from ours
            self._heartbeat_s = max(_LEAST_HEARTBEAT_S, request.heartbeat_ms / 1000)
        parcels = self._nixl if request.parcel_bytes else None
        most_bytes = min(request.parcel_bytes, parcels.staging.slot_bytes) if parcels else FRAME_BYTES
        tokens, offered = tokens_checksum(request.tokens), 0
        while offered < len(request.tokens) // BLOCK_TOKENS:
            blocks, ready_ms = await self._next_offer()
            if isinstance(blocks, RequestError):
                raise blocks
            unwanted = max(0, request.first_block - offered)
            plan = plan_frames(store, request.fingerprint, offered + unwanted, blocks[unwanted:], most_bytes)
            parts = (
                (TransferResponse(frame=header, ready_ms=ready_ms, tokens_checksum=tokens), group)
                for header, group in plan
            )
            await (self._send_parcels(store, parcels, parts) if parcels else self._send_payloads(store, parts))
            offered += len(blocks)
        await wait_for_caller(self._context.read(), self._peer_timeout_s)

    async def _send_payloads(self, store: BlockStore, parts: _Parts) -> None:
        for response, blocks in parts:
            fill_frame(store, response.frame, blocks)
            await self._write(response)

    async def _send_parcels(self, store: BlockStore, parcels: NixlTransport, parts: _Parts) -> None:
        staging = parcels.staging
        try:
            for response, blocks in parts:
                # A call never waits for a slot while it holds one, so no payload follows an unconfirmed parcel.
                while self._lent and (len(self._lent) == _PARCELS_AHEAD or staging.exhausted):
                    staging.give_back(await self._read_receipt())
                if not (self._lent or self._parcels_held or self._found_no_slot):
                    response.agent.CopyFrom(parcels.description)
                if await self._borrow_slot(staging):
                    parcels.pack(store, response.frame, blocks, self._lent[-1])
                else:
                    fill_frame(store, response.frame, blocks)
                await self._write(response)
            while self._lent:
                staging.give_back(await self._read_receipt())
                await self._write(TransferResponse())
        finally:
            while self._lent:  # the caller may still be reading these, but they will never be confirmed
                staging.give_back(self._lent.pop())

    async def _borrow_slot(self, staging: StagingBuffer) -> bool:
        """Within a heartbeat, since callers that stand still may hold every slot until they time out."""
        if not self._found_no_slot:
            try:
                async with asyncio.timeout(self._heartbeat_s):
                    self._lent.append(await staging.take())
            except TimeoutError:
                self._found_no_slot = True
        return not self._found_no_slot

    async def _read_receipt(self) -> Tensor:
        """Returns the slot that it frees."""
        receipt = await wait_for_caller(self._context.read(), self._peer_timeout_s)
        if not isinstance(receipt, TransferRequest) or receipt.parcels_read != self._parcels_held + 1:
            raise invalid("parcels_read", f"must be {self._parcels_held + 1} in the next receipt")
        self._parcels_held += 1
        return self._lent.popleft()

    async def _write(self, response: TransferResponse) -> None:
        if self._check_held and response.HasField("frame"):
            self._check_held()
        response.parcels_held = self._parcels_held
        await wait_for_caller(self._context.write(response), self._peer_timeout_s)

    async def _next_offer(self) -> _Offer:
        while True:
            try:
                async with asyncio.timeout(self._heartbeat_s):
                    return await self._ready.get()
            except TimeoutError:
                await self._write(TransferResponse())
