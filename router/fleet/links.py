"""Keeps a call open to whatever worker is at one address, and notices when that worker dies, freezes or leaves."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import grpc

from baton.core.identity import ModelIdentity
from baton.router.fleet.workers import DecodeWorker, Worker
from baton.rpc.adapter_registry import AdapterRegistry
from baton.rpc.cluster import Cluster
from baton.rpc.config import HEARTBEATS_PER_TIMEOUT
from baton.rpc.send_queue import SendQueue
from baton.rpc.silence import SilenceTimer, silence_timeout
from baton.rpc.status import describe_unreachable, to_request_error
from baton.v1.worker_pb2 import DecodeRequest, WatchRequest, WorkerInfo
from baton.v1.worker_pb2_grpc import DecodeServiceStub, PrefillServiceStub

log = logging.getLogger(__name__)

_RETRY_S = 0.25
_DRAIN_POLL_S = 0.1
_REFUSALS = ("STUCK", "SHUTTING_DOWN", "CLUSTER_SECRET")
# What a busy router has yet to read must wait in the worker's outbox, where it is merged. gRPC's own window would hold
# megabytes of messages, each of which costs the router a write to every client. A larger message still gets through.
_SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8 << 10)]


class Link:
    """`worker` is set while there is one to use, and `problem` says why there is not."""

    def __init__(
        self,
        role: str,
        address: str,
        name: str,
        timeout_s: float,
        cluster: Cluster,
        ledger: AdapterRegistry,
        object_to: Callable[[WorkerInfo], str],
        on_change: Callable[[], None],
    ) -> None:
        self.role = role
        self.address = address
        self.worker: Worker | None = None
        self.problem = "it has not answered yet"
        self.last_identity: ModelIdentity | None = None  # which outlasts its worker
        self._cluster = cluster
        self._ledger = ledger
        self._name = name  # which resolved to the address
        self._timeout_s = timeout_s
        self._object_to = object_to
        self._on_change = on_change
        self._retired = False

    def set_retired(self, retired: bool) -> None:
        """A retired link ends once its worker is no longer needed."""
        self._retired = retired
        if self.worker:
            self.worker.retired = retired

    async def run(self) -> None:
        try:
            while not self._retired:
                # A channel for each call: that of a frozen worker may never learn that it is dead.
                async with self._cluster.channel(self.address, self._name, _SMALL_WINDOW) as channel:
                    problem = await self._call(channel)
                    if self.worker or problem != self.problem:
                        log.warning("not using the %s worker at %s: %s", self.role, self.address, problem)
                    self.problem = problem
                    self._drop()
                await asyncio.sleep(_RETRY_S)
        finally:
            self._drop()

    def _drop(self) -> None:
        if worker := self.worker:
            self.worker = None
            self._on_change()
            worker.disconnect()

    async def _call(self, channel: grpc.aio.Channel) -> str:
        """Returns why the call is over."""
        tasks = [asyncio.create_task(self._wait_until_drained())]
        try:
            async with silence_timeout(self._timeout_s) as silence:
                tasks.append(asyncio.create_task(self._follow(channel, silence)))
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except TimeoutError:
            return f"it has been silent for {self._timeout_s:g} s"
        finally:
            for task in tasks:
                task.cancel()

    async def _wait_until_drained(self) -> str:
        while True:
            await asyncio.sleep(_DRAIN_POLL_S)
            if self.worker and self.worker.leaving and not self.worker.holds:
                return "it has drained"

    async def _follow(self, channel: grpc.aio.Channel, silence: SilenceTimer) -> str:
        outbox, heartbeat_ms = SendQueue(DecodeRequest), round(self._timeout_s * 1000 / HEARTBEATS_PER_TIMEOUT)
        call: Any
        sending = None
        if self.role == "decode":
            outbox.edit().heartbeat_ms = heartbeat_ms
            call = DecodeServiceStub(channel).Decode(metadata=self._cluster.metadata())
            sending = asyncio.create_task(_send(outbox, call))
        else:
            request = WatchRequest(heartbeat_ms=heartbeat_ms)
            call = PrefillServiceStub(channel).Watch(request, metadata=self._cluster.metadata())
        try:
            async for response in call:
                silence.reset()
                if problem := self._receive(response, outbox):
                    return problem
            return "it has ended the call"
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return f"it is not a {self.role} worker"
            refusal = to_request_error(error)
            return refusal.message if refusal.reason in _REFUSALS else f"it {describe_unreachable(error)}"
        finally:
            call.cancel()
            if sending:
                sending.cancel()

    def _receive(self, response: Any, outbox: SendQueue[DecodeRequest]) -> str:
        report = response.report
        if not (worker := self.worker):
            if objection := self._object_to(info := report.worker):
                return objection
            decodes = self.role == "decode"
            worker = DecodeWorker(self.address, info, outbox, self._ledger) if decodes else Worker(self.address, info)
            if self._name != self.address:
                worker.kv_authority = worker.kv_authority or self._name
            self.worker, self.last_identity, worker.retired = worker, worker.identity, self._retired
            log.info("the %s worker at %s is connected", self.role, self.address)
            self._on_change()
        if report.draining and not worker.draining:
            log.info("the %s worker at %s is draining", self.role, self.address)
            self._on_change()
        if not worker.hear(report):
            return "some of its cache events are missing"
        if isinstance(worker, DecodeWorker):
            worker.deliver(response)
        return ""


async def _send(outbox: SendQueue[DecodeRequest], call: Any) -> None:
    """Given an iterator instead, gRPC would leave its own task behind whenever the worker ends the call."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # reading will show that it ended
        while True:
            await call.write(await outbox.take())
