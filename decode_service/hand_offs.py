"""Fetches the blocks that the scheduler has reserved for a hand-off."""

import asyncio
import logging
import time
from collections.abc import Sequence

from opentelemetry.trace import SpanKind

from baton.core.blocks import BLOCK_TOKENS
from baton.core.errors import StartupError
from baton.core.layout import Rank
from baton.core.pace import PaceMeter
from baton.core.request import HandOff
from baton.decode_service.follower_fetch import FollowerFetch
from baton.decode_service.jobs import Job
from baton.decode_service.metrics import DecodeMetrics
from baton.engine.speculation.draft import DraftPool
from baton.engine.startup import LoadedEngine
from baton.kv_transfer.fetcher import Fetcher
from baton.kv_transfer.frames import TransferError
from baton.kv_transfer.shard_fetch import ShardFetch
from baton.rpc.cluster import Cluster
from baton.rpc.config import WorkerConfig
from baton.telemetry.spans import Span
from baton.v1.kv_transfer_pb2 import TransferRequest

log = logging.getLogger(__name__)


class HandOffs:
    def __init__(
        self,
        loaded: LoadedEngine,
        config: WorkerConfig,
        meter: PaceMeter,
        metrics: DecodeMetrics,
        ranks: Sequence[Rank],
    ) -> None:
        # Raises when a follower can no longer be told to stop writing, which the worker must not outlive.
        self.broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._loaded = loaded
        self._meter = meter
        self._metrics = metrics
        self._peer_timeout_s = config.peer_timeout
        self._fetcher = Fetcher(loaded.store, config)
        self._cluster = Cluster(config)
        self._followers = [self._cluster.channel_to_rank(rank.address) for rank in ranks[1:]]
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by request id
        self._draft_is_missed = False

    def start(self, job: Job, hand_off: HandOff) -> None:
        loaded, blocks = self._loaded, hand_off.blocks
        span = Span("transfer", job.span.outgoing_headers, SpanKind.CLIENT)
        request = _request(job, hand_off, loaded.identity.fingerprint, span)
        followers = [
            FollowerFetch(channel, self._cluster, self._peer_timeout_s, request, blocks) for channel in self._followers
        ]
        shares: list[ShardFetch | FollowerFetch] = [ShardFetch(self._fetcher, loaded.store, request, blocks), *followers]
        if loaded.draft:
            loaded.draft.coverage.drop(blocks, 0, len(blocks) * BLOCK_TOKENS)

        def end(task: asyncio.Task[None]) -> None:
            del self._tasks[hand_off.request_id]
            error = None if task.cancelled() else task.exception()
            if lost := [rank for rank, share in enumerate(followers, 1) if share.may_be_writing]:
                self._break(lost[0])
                return
            loaded.engine.end_hand_off(hand_off.request_id, received := min(share.received for share in shares))
            broken = error and received < len(blocks) and job.caller.jobs.get(job.sequence_id) is job
            outcome = "broken" if broken else "whole" if received == len(blocks) else "cancelled"
            self._metrics.transfers.labels(outcome).inc()
            self._metrics.transfer_bytes.inc(received * loaded.store.block_bytes)
            span.set_attributes({"server.address": hand_off.address, "baton.blocks": received, "baton.outcome": outcome})
            span.end("TRANSFER_BROKE" if broken else "")
            if error and broken:
                log.warning(
                    "the transfer from %r broke after %d of %d blocks, so the rest is computed here: %s",
                    *(hand_off.address, received, len(blocks), _first_cause(error)),
                    extra=span.ids,
                )

        self._tasks[hand_off.request_id] = task = asyncio.create_task(self._run(job, hand_off, shares, span))
        task.add_done_callback(end)

    def abort(self, request_id: int) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()

    async def close(self) -> None:
        self.broken.cancel()
        await asyncio.gather(self._fetcher.close(), *(channel.close() for channel in self._followers))

    def _break(self, rank: int) -> None:
        if not self.broken.done():
            self.broken.set_exception(
                StartupError(
                    f"rank {rank} stopped answering during a KV transfer and may still write its blocks, so the worker"
                    " cannot go on; if the rank was only slow, raise --peer-timeout"
                )
            )

    async def _run(self, job: Job, hand_off: HandOff, shares: Sequence[ShardFetch | FollowerFetch], span: Span) -> None:
        """It ends only when every share has. If one breaks, the others are stopped."""
        async with asyncio.TaskGroup() as together:
            fetches = [together.create_task(_fetch(share, job, hand_off)) for share in shares]
            if self._loaded.draft:
                together.create_task(self._fetch_draft(job, hand_off, self._loaded.draft, span))
        added_ms = max(fetch.result() for fetch in fetches)
        job.transfer_ms += added_ms
        self._metrics.transfer_s.observe(added_ms / 1000)
        self._meter.transfer(time.monotonic(), added_ms / 1000, len(hand_off.blocks) * BLOCK_TOKENS)

    async def _fetch_draft(self, job: Job, hand_off: HandOff, draft: DraftPool, span: Span) -> None:
        """The sequence can do without it. Leaders have all of it."""
        share = ShardFetch(self._fetcher, draft.store, _request(job, hand_off, draft.fingerprint, span), hand_off.blocks)
        try:
            await _fetch(share, job, hand_off)
            self._draft_is_missed = False
        except TransferError as error:
            if not self._draft_is_missed:
                log.warning(
                    "the draft model's KV does not come from %r, so guessing starts late: %s", hand_off.address, error
                )
            self._draft_is_missed = True
        draft.coverage.add(hand_off.blocks, 0, share.received * BLOCK_TOKENS)


def _request(job: Job, hand_off: HandOff, fingerprint: str, span: Span) -> TransferRequest:
    return TransferRequest(
        fingerprint=fingerprint,
        tokens=hand_off.tokens,
        first_block=hand_off.first_block,
        cache_salt=job.request.cache_salt,
        priority=job.request.priority,
        claim=job.claim,
        tracing=span.outgoing_headers.tracing(),
        adapter=vars(job.request.adapter.ref) if job.request.adapter else None,
    )


async def _fetch(share: ShardFetch | FollowerFetch, job: Job, hand_off: HandOff) -> float:
    return await share.fetch(hand_off.address, job.deadline and job.deadline - time.monotonic(), job.prefill_authority)


def _first_cause(error: BaseException) -> BaseException:
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error
