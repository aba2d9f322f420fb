import asyncio
import contextlib
import functools
import inspect
import os
from unittest import mock

import pytest
import uvloop

from baton.kv_transfer.fetcher import Fetcher
from baton.kv_transfer.peers import PeerCache
from baton.rpc.cluster import Cluster
from baton.rpc.config import WorkerConfig
from tests.kv_transfer.rig import HandOff
from tests.kv_transfer.source import Source, pool

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as in a worker, or each server that stops is announced

# On one host UCX reads a peer's memory directly. Over TCP it needs the peer's help, so a read can stall.
TRANSPORTS = {"grpc": {}, "nixl": {}, "nixl-tcp": {"UCX_TLS": "tcp"}}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Coroutine tests share one event loop, since they share fetchers."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
        pyfuncitem.funcargs["runner"].run(test(**arguments))
        return True


@pytest.fixture(scope="package", autouse=True)
def runner():
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield runner


@pytest.fixture(scope="package")
def sources():
    """They start together, and each listens when a test first needs it."""
    kinds = {
        "long timeout": ("nixl",),
        "short timeout": ("nixl", 0, 0.5),
        "without nixl": ("grpc",),
        "first boot": ("nixl",),
        "second boot": ("nixl", 1),
    }
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Source(*settings)) for name, settings in kinds.items()}


@pytest.fixture(scope="package")
def source(sources):
    return sources["long timeout"].listen()


@pytest.fixture(scope="package")
def short_timeout_source(sources):
    return sources["short timeout"].listen()


@pytest.fixture(scope="package")
def store():
    return pool("reference")  # whose layout is not the sources'


@pytest.fixture(scope="package")
def fetchers(runner, sources, store):
    fetchers = {}
    for name, variables in TRANSPORTS.items():
        with mock.patch.dict(os.environ, variables, UCX_NET_DEVICES="lo"):
            fetchers[name] = Fetcher(store, WorkerConfig(name.partition("-")[0], peer_timeout=60))
    yield fetchers
    for fetcher in fetchers.values():
        runner.run(fetcher.close())


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def fetcher(runner, fetchers, transport, store):
    """It remembers no earlier test's peers, whose ports may come round again."""
    store.cache.data.zero_()
    yield (fetcher := fetchers[transport])
    runner.run(fetcher._peers.close())
    fetcher._peers = PeerCache(Cluster(WorkerConfig()))


@pytest.fixture
def short_timeout(fetcher, monkeypatch):
    monkeypatch.setattr(fetcher, "_peer_timeout_s", 0.5)


@pytest.fixture
def hand_off(fetcher, store):
    return functools.partial(HandOff, fetcher, store)
