"""The decode worker's end of KvTransferService.Transfer."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

import grpc

from baton.kv_transfer.frames import Assembler, BlockStore, TransferError, tokens_checksum
from baton.kv_transfer.layouts import box_to_proto
from baton.kv_transfer.malloc import raise_malloc_thresholds
from baton.kv_transfer.nixl_agent import NixlError
from baton.kv_transfer.nixl_transport import NixlTransport, open_nixl
from baton.kv_transfer.parsing import parse_response
from baton.kv_transfer.peers import Peer, PeerCache
from baton.rpc.cluster import Cluster
from baton.rpc.config import HEARTBEATS_PER_TIMEOUT, WorkerConfig
from baton.rpc.silence import silence_timeout
from baton.v1.kv_transfer_pb2 import KvFrame, NixlAgent, Rank, TransferRequest

log = logging.getLogger(__name__)

NIXL_RETRY_S = 30.0

_PATH = "/baton.v1.KvTransferService/Transfer"
_Method: TypeAlias = "grpc.aio.StreamStreamMultiCallable[TransferRequest, bytes]"
_Call: TypeAlias = "grpc.aio.StreamStreamCall[TransferRequest, bytes]"


class RankRedirect(TransferError):
    """The rank that was called lacks some of the box, and has answered with the list of its worker's ranks."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        # `ShardFetch` catches a first redirect, which is normal. So this message shows only after a second one.
        super().__init__("a rank lacks the layers or heads that it was said to have")
        self.ranks = ranks


class Fetcher:
    """Fetches blocks from prefill workers, through NIXL if both ends have it."""

    def __init__(self, store: BlockStore, config: WorkerConfig) -> None:
        self._peer_timeout_s = config.peer_timeout
        self._nixl = open_nixl(store, config)
        self._cluster = Cluster(config)
        self._peers = PeerCache(self._cluster)
        raise_malloc_thresholds()  # so that frame-sized buffers are reused, and not mapped afresh for each frame

    async def fetch(
        self, address: str, request: TransferRequest, assembler: Assembler, timeout_s: float | None, authority: str = ""
    ) -> float:
        """Fills the assembler's blocks. Returns the milliseconds that moving them took, beyond computing them.

        Only this task writes the blocks, between awaits. So once it has ended or been cancelled, nothing does.
        """
        with self._peers.using(address, authority) as peer:
            try:
                async with silence_timeout(self._peer_timeout_s) as silence:
                    fetch = _Fetch(
                        peer, self._cluster, request, assembler, timeout_s, self._peer_timeout_s, silence.reset
                    )
                    may_use_nixl = time.monotonic() >= peer.no_nixl_until
                    return await fetch.run(self._nixl if may_use_nixl else None)
            except TimeoutError as error:
                peer.silent = True
                raise TransferError(f"nothing arrived for {self._peer_timeout_s:g} s") from error

    async def close(self) -> None:
        await self._peers.close()
        if self._nixl:
            await self._nixl.close()


class _Fetch:
    """Makes one Transfer call. If NIXL fails, it makes a second that asks for the remaining blocks as payloads."""

    def __init__(
        self,
        peer: Peer,
        cluster: Cluster,
        request: TransferRequest,
        assembler: Assembler,
        timeout_s: float | None,
        peer_timeout_s: float,
        on_progress: Callable[[], None],
    ) -> None:
        self._peer = peer
        self._cluster = cluster
        self._request = request
        self._assembler = assembler
        self._timeout_s = timeout_s
        self._peer_timeout_s = peer_timeout_s
        self._on_progress = on_progress
        self._began = time.monotonic()
        self._ready_ms = 0.0  # the `ready_ms` of the current call's latest frame

    async def run(self, nixl: NixlTransport | None) -> float:
        computing_ms = 0.0
        try:
            await self._call(nixl)
        except NixlError as error:
            self._peer.no_nixl_until = time.monotonic() + NIXL_RETRY_S
            self._log_transport(without_nixl=str(error))
            computing_ms = self._ready_ms
            self._assembler.rewind()
            await self._call(None)
        computing_ms += self._ready_ms
        elapsed_ms = (time.monotonic() - self._began) * 1000
        return max(0.0, elapsed_ms - computing_ms)

    async def _call(self, nixl: NixlTransport | None) -> None:
        request = TransferRequest()
        request.CopyFrom(self._request)
        request.box.CopyFrom(box_to_proto(self._assembler.box))
        request.first_block += self._assembler.received
        request.heartbeat_ms = round(min(60, self._peer_timeout_s / HEARTBEATS_PER_TIMEOUT) * 1000)
        request.parcel_bytes = nixl.staging.slot_bytes if nixl else 0
        left_s = None if self._timeout_s is None else self._began + self._timeout_s - time.monotonic()
        # The generated stub would parse the responses, which copies their payloads. See parsing.py.
        method: _Method = self._peer.channel.stream_stream(_PATH, lambda message: message.SerializeToString())
        call = method(timeout=left_s, metadata=(*request.tracing.items(), *self._cluster.metadata()))
        try:
            await call.write(request)
            await self._receive(call, nixl)
            await call.done_writing()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            # A write raises InvalidStateError if the call has already ended.
            raise TransferError(await call.details() or "the stream ended early") from error
        except BaseException:
            call.cancel()
            raise
        # Waiting for the call's status would delay the first token, so the call is left to end by itself.
        asyncio.get_running_loop().call_later(self._peer_timeout_s, call.cancel)

    async def _receive(self, call: _Call, nixl: NixlTransport | None) -> None:
        expected_checksum = tokens_checksum(self._request.tokens)
        source = NixlAgent()
        parcels_read = 0
        while not self._assembler.complete:
            message = await call.read()
            if not isinstance(message, bytes):
                raise TransferError("the stream ended early")
            response, payload = parse_response(message)
            self._on_progress()
            if response.ranks:
                raise RankRedirect(response.ranks)
            self._assembler.confirm(response.parcels_held)
            if not response.HasField("frame"):
                continue
            if response.tokens_checksum != expected_checksum:
                raise TransferError("a frame was computed from other tokens")
            self._ready_ms = max(0.0, response.ready_ms)
            if response.HasField("agent"):
                source = response.agent
            if nixl and response.frame.HasField("parcel"):
                await self._read_parcel(nixl, source, response.frame)
                parcels_read += 1
                await call.write(TransferRequest(parcels_read=parcels_read))
            else:
                self._assembler.accept(response.frame, payload)
        if nixl:
            cause = "other calls hold all its staging slots" if source.name else "it does not offer NIXL"
            self._log_transport(without_nixl=None if parcels_read else cause)

    async def _read_parcel(self, nixl: NixlTransport, source: NixlAgent, frame: KvFrame) -> None:
        seconds = self._peer_timeout_s / 2  # the other half is left for trying gRPC
        try:
            async with silence_timeout(seconds):
                await nixl.read_parcel(source, frame, self._assembler)
        except TimeoutError as error:
            raise NixlError(f"a NIXL read stalled for {seconds:g} s") from error
        except TransferError as error:
            raise NixlError(f"a NIXL read failed: {error}") from error
        self._on_progress()

    def _log_transport(self, without_nixl: str | None) -> None:
        """Logs a peer's transport when it changes. `without_nixl` says why NIXL was not used, if it was not."""
        peer = self._peer
        if without_nixl and peer.uses_nixl is not False:
            log.warning("KV from %s comes over gRPC: %s", peer.address, without_nixl)
        elif not without_nixl and not peer.uses_nixl:
            log.info("KV from %s comes through NIXL", peer.address)
        peer.uses_nixl = not without_nixl
