import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton.router.fleet.links import Link
from baton.rpc.adapter_registry import AdapterRegistry
from baton.rpc.cluster import Cluster
from baton.rpc.config import ClusterConfig
from baton.v1 import worker_pb2, worker_pb2_grpc

STEP = worker_pb2.DecodeResponse(tokens=[{"id": number, "position": 1000, "token": 1000} for number in range(256)])
MANY_KEYS = range(1, 100_000)


class EagerWorker(worker_pb2_grpc.DecodeServiceServicer):
    steps_sent = 0

    def Decode(self, requests, context):
        yield worker_pb2.DecodeResponse(report={"worker": {"boot_id": "eager"}})
        for self.steps_sent in range(100):
            yield STEP
        yield worker_pb2.DecodeResponse(report={"cache": [{"stored": MANY_KEYS}]})
        yield from itertools.repeat(STEP)


def test_what_a_busy_router_has_not_read_stays_with_the_worker_and_a_large_message_still_comes():
    worker = EagerWorker()
    server = grpc.server(ThreadPoolExecutor(1))
    unread_bytes = []
    worker_pb2_grpc.add_DecodeServiceServicer_to_server(worker, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()

    def be_busy():
        time.sleep(0.3)
        unread_bytes.append(worker.steps_sent * STEP.ByteSize())

    async def read_until_the_large_message():
        link = Link("decode", address, address, 60, Cluster(ClusterConfig()), AdapterRegistry(), lambda _: "", be_busy)
        running = asyncio.create_task(link.run())
        async with asyncio.timeout(60):
            while not (link.worker and link.worker.cached == set(MANY_KEYS)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        running.cancel()

    try:
        asyncio.run(read_until_the_large_message())
    finally:
        server.stop(0)
    assert unread_bytes[0] < 16 << 10
