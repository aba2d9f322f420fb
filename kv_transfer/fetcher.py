"""The decode worker's end of KvTransferService.Transfer."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

import grpc

from baton.kv_transfer.frames import Assembler, BlockStore, TransferError, tokens_checksum
from baton.kv_transfer.malloc import raise_malloc_thresholds
from baton.kv_transfer.layouts import encode_box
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
    """The rank that was called lacks some of the box, and names its worker's ranks instead."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        super().__init__("a rank lacks the layers or heads that it was said to have")
        self.ranks = ranks


class Fetcher:
    def __init__(self, store: BlockStore, config: WorkerConfig) -> None:
        self._peer_timeout_s = config.peer_timeout
        self._nixl = open_nixl(store, config)
        self._cluster = Cluster(config)
        self._peers = PeerCache(self._cluster)
        raise_malloc_thresholds()

    async def fetch(
        self, address: str, request: TransferRequest, into: Assembler, timeout_s: float | None, authority: str = ""
    ) -> float:
        """Returns the milliseconds that moving the blocks added to computing them.

        Only this task writes the blocks, between awaits. So once it has ended or been cancelled, nothing does.
        """
        with self._peers.using(address, authority) as peer:
            try:
                async with silence_timeout(self._peer_timeout_s) as silence:
                    fetch = _Fetch(peer, self._cluster, request, into, timeout_s, self._peer_timeout_s, silence.reset)
                    return await fetch.run(self._nixl if time.monotonic() >= peer.no_nixl_until else None)
            except TimeoutError as error:
                peer.silent = True
                raise TransferError(f"nothing arrived for {self._peer_timeout_s:g} s") from error

    async def close(self) -> None:
        await self._peers.close()
        if self._nixl:
            await self._nixl.close()


class _Fetch:
    """One call, and if NIXL fails, a second for the rest."""

    def __init__(
        self,
        peer: Peer,
        cluster: Cluster,
        request: TransferRequest,
        into: Assembler,
        timeout_s: float | None,
        peer_timeout_s: float,
        progressed: Callable[[], None],
    ) -> None:
        self._peer = peer
        self._cluster = cluster
        self._request = request
        self._into = into
        self._timeout_s = timeout_s
        self._peer_timeout_s = peer_timeout_s
        self._progressed = progressed
        self._began = time.monotonic()
        self._ready_ms = 0.0  # of the current call's last frame

    async def run(self, parcels: NixlTransport | None) -> float:
        computing_ms = 0.0
        try:
            await self._call(parcels)
        except NixlError as error:
            self._peer.no_nixl_until = time.monotonic() + NIXL_RETRY_S
            self._log_transport(without_nixl=str(error))
            computing_ms = self._ready_ms
            self._into.rewind()
            await self._call(None)
        return max(0.0, (time.monotonic() - self._began) * 1000 - computing_ms - self._ready_ms)

    async def _call(self, parcels: NixlTransport | None) -> None:
        request = TransferRequest()
        request.CopyFrom(self._request)
        request.box.CopyFrom(encode_box(self._into.box))
        request.first_block += self._into.received
        request.heartbeat_ms = round(min(60, self._peer_timeout_s / HEARTBEATS_PER_TIMEOUT) * 1000)
        request.parcel_bytes = parcels.staging.slot_bytes if parcels else 0
        left_s = None if self._timeout_s is None else self._began + self._timeout_s - time.monotonic()
        # Not through the stub, since we parse the responses ourselves.
        method: _Method = self._peer.channel.stream_stream(_PATH, lambda message: message.SerializeToString())
        call = method(timeout=left_s, metadata=(*request.tracing.items(), *self._cluster.metadata()))
        try:
            await call.write(request)
            await self._receive(call, parcels)
            await call.done_writing()
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:  # the latter if it ended before a write
            raise TransferError(await call.details() or "the stream ended early") from error
        except BaseException:
            call.cancel()
            raise
        asyncio.get_running_loop().call_later(self._peer_timeout_s, call.cancel)  # no token waits for the call's status

    async def _receive(self, call: _Call, parcels: NixlTransport | None) -> None:
        expected_tokens, source, parcels_read = tokens_checksum(self._request.tokens), NixlAgent(), 0
        while not self._into.complete:
            if not isinstance(message := await call.read(), bytes):
                raise TransferError("the stream ended early")
            response, payload = parse_response(message)
            self._progressed()
            if response.ranks:
                raise RankRedirect(response.ranks)
            self._into.confirm(response.parcels_held)
            if not response.HasField("frame"):
                continue
            if response.tokens_checksum != expected_tokens:
                raise TransferError("a frame is of other tokens")
            self._ready_ms = max(0.0, response.ready_ms)
            source = response.agent if response.HasField("agent") else source
            if parcels and response.frame.HasField("parcel"):
                await self._unpack(parcels, source, response.frame)
                await call.write(TransferRequest(parcels_read=(parcels_read := parcels_read + 1)))
            else:
                self._into.accept(response.frame, payload)
        if parcels:
            cause = "other calls hold all its staging slots" if source.name else "it does not offer NIXL"
            self._log_transport(without_nixl=None if parcels_read else cause)

    async def _unpack(self, parcels: NixlTransport, source: NixlAgent, frame: KvFrame) -> None:
        seconds = self._peer_timeout_s / 2  # which leaves the other half to find out whether gRPC still works
        try:
            async with silence_timeout(seconds):
                await parcels.unpack(source, frame, self._into)
        except TimeoutError as error:
            raise NixlError(f"a NIXL read stalled for {seconds:g} s") from error
        except TransferError as error:
            raise NixlError(f"a NIXL read failed: {error}") from error
        self._progressed()

    def _log_transport(self, without_nixl: str | None) -> None:
        """Only when it changes."""
        peer = self._peer
        if without_nixl and peer.uses_nixl is not False:
            log.warning("KV from %s comes over gRPC: %s", peer.address, without_nixl)
        elif not without_nixl and not peer.uses_nixl:
            log.info("KV from %s comes through NIXL", peer.address)
        peer.uses_nixl = not without_nixl
