"""What a decode worker keeps for each prefill worker that it has lately fetched from."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from baton.rpc.cluster import Cluster

MAX_PEERS = 64  # beyond those in use

OPTIONS = [
    ("grpc.client_idle_timeout_ms", 60_000),  # hang up on a peer that we have stopped using
    ("grpc.http2.lookahead_bytes", 4 << 20),  # the next frames travel while this one is written to the pool
]


@dataclass(eq=False)
class Peer:
    address: str
    authority: str
    channel: grpc.aio.Channel
    calls: int = 0
    silent: bool = False  # so its connection may be dead without anyone having said so
    no_nixl_until: float = 0
    uses_nixl: bool | None = None  # as last logged


class PeerCache:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._peers: dict[str, Peer] = {}  # the least recently used first
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def using(self, address: str, authority: str = "") -> Iterator[Peer]:
        peer = self._peers.pop(address, None)
        # A channel in back-off fails calls without trying, though the worker may be back. A new one dials at once.
        failing = peer and (peer.silent or peer.channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE)
        if peer and (failing or peer.authority != authority):
            self._close_if_abandoned(peer)
            peer = None
        self._peers[address] = peer = peer or Peer(
            address, authority, self._cluster.channel(address, authority, OPTIONS)
        )
        peer.calls += 1
        try:
            yield peer
        finally:
            peer.calls -= 1
            self._close_if_abandoned(peer)
            for oldest in [known for known in self._peers.values() if not known.calls][:-MAX_PEERS]:
                self._close_if_abandoned(self._peers.pop(oldest.address))

    async def close(self) -> None:
        peers, self._peers = self._peers, {}
        await asyncio.gather(*self._closing, *(peer.channel.close() for peer in peers.values()))

    def _close_if_abandoned(self, peer: Peer) -> None:
        if not peer.calls and self._peers.get(peer.address) is not peer:
            self._closing.add(task := asyncio.create_task(peer.channel.close()))
            task.add_done_callback(self._closing.discard)
