"""What a decode worker's followers serve: each fetches its own share of a hand-off when the leader says so."""

import asyncio

import grpc

from baton.core.errors import Code, RequestError, first_line
from baton.engine.startup import LoadedRank
from baton.kv_transfer.fetcher import Fetcher
from baton.kv_transfer.shard_fetch import ShardFetch
from baton.rpc.config import WorkerConfig
from baton.rpc.silence import wait_for_caller
from baton.rpc.status import Context, reporting_errors
from baton.v1.ranks_pb2 import FillRequest, FillResponse
from baton.v1.ranks_pb2_grpc import add_FillServiceServicer_to_server


class DecodeRank:
    names = ("baton.v1.FillService",)

    def __init__(self, loaded: LoadedRank, server: grpc.aio.Server, config: WorkerConfig) -> None:
        self._loaded = loaded
        self._peer_timeout_s = config.peer_timeout
        self._fetcher = Fetcher(loaded.store, config)
        add_FillServiceServicer_to_server(self, server)

    async def Fill(self, _requests: object, context: Context) -> None:
        async with reporting_errors(context):
            order = await wait_for_caller(context.read(), self._peer_timeout_s)
            if not isinstance(order, FillRequest) or order.transfer.fingerprint != self._loaded.identity.fingerprint:
                raise RequestError(Code.FAILED_PRECONDITION, "this rank has other weights or number formats")
            await context.write(await self._fill(order, context))

    async def close(self) -> None:
        await self._fetcher.close()

    async def _fill(self, order: FillRequest, context: Context) -> FillResponse:
        share = ShardFetch(self._fetcher, self._loaded.store, order.transfer, list(order.blocks))
        fetch = asyncio.create_task(
            share.fetch(order.address, order.timeout_s if order.HasField("timeout_s") else None, order.authority)
        )
        told_to_stop = asyncio.ensure_future(context.read())
        told_to_stop.add_done_callback(lambda _: fetch.cancel())
        try:
            while not (await asyncio.wait([fetch], timeout=order.heartbeat_s))[0]:
                await context.write(FillResponse())
        finally:
            told_to_stop.cancel()
        outcome = FillResponse(stopped=True, received=share.received)
        if fetch.cancelled():
            outcome.error = "it was stopped"
        elif error := fetch.exception():
            outcome.error = first_line(error)
        else:
            outcome.added_ms = fetch.result()
        return outcome
