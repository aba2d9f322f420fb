import asyncio

import pytest

from baton.kv_transfer import peers
from baton.kv_transfer.peers import PeerCache
from baton.rpc.cluster import Cluster
from baton.rpc.config import WorkerConfig


def closed(peer):
    return peer.channel._channel.closed()  # gRPC tells no other way, short of a call


@pytest.fixture
def known(runner):
    """Its channels never dial, since nothing is called on them."""
    yield (known := PeerCache(Cluster(WorkerConfig())))
    runner.run(known.close())


def visit(known, port):
    with known.using(f"127.0.0.1:{port}") as peer:
        return peer


async def test_the_least_recently_used_channels_close_but_none_in_use(known, monkeypatch):
    monkeypatch.setattr(peers, "MAX_PEERS", 2)
    with known.using("127.0.0.1:1") as busy:
        visited = [visit(known, port) for port in (2, 3, 2, 4)]
        await asyncio.sleep(0)
        assert [closed(peer) for peer in (busy, *visited)] == [False, False, True, False, False]


async def test_a_silent_peers_channel_is_replaced_and_closes_after_its_last_call(known):
    with known.using("127.0.0.1:1") as old:
        old.silent = True
        new = visit(known, 1)
        await asyncio.sleep(0)
        assert new is not old and not closed(old)
    await asyncio.sleep(0)
    assert closed(old) and not closed(new)
