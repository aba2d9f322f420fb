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
# A worker that ends the call for one of these reasons explains it in words that `baton status` can show.
_REFUSALS = ("STUCK", "SHUTTING_DOWN", "CLUSTER_SECRET")
# A small flow-control window keeps a busy router's unread messages in the worker's send queue, where they are merged.
# gRPC's default window would buffer megabytes of them, and each costs the router a write to every client.
# A message that is larger than the window still gets through.
_SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8 << 10)]


class Link:
    """The connection to one address. `worker` is set while one is usable there; otherwise `problem` says why not.

    `check_worker` returns the reason to refuse a worker that has just answered, or "" to accept it.
    """

    def __init__(
        self,
        role: str,
        address: str,
        name: str,
        timeout_s: float,
        cluster: Cluster,
        registry: AdapterRegistry,
        check_worker: Callable[[WorkerInfo], str],
        on_change: Callable[[], None],
    ) -> None:
        self.role = role
        self.address = address
        self.worker: Worker | None = None
        self.problem = "it has not answered yet"
        self.last_identity: ModelIdentity | None = None  # kept after the worker is lost
        self._cluster = cluster
        self._registry = registry
        self._name = name  # the name that resolved to the address
        self._timeout_s = timeout_s
        self._check_worker = check_worker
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
                # Each call gets a new channel, because a channel to a frozen worker may never notice that it is dead.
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
                tasks.append(asyncio.create_task(self._read_call(channel, silence)))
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
            if self.worker and self.worker.leaving and not self.worker.active_placements:
                return "it has drained"

    async def _read_call(self, channel: grpc.aio.Channel, silence: SilenceTimer) -> str:
        """Opens the call and reads it. Returns why it is over."""
        send_queue = SendQueue(DecodeRequest)
        heartbeat_ms = round(self._timeout_s * 1000 / HEARTBEATS_PER_TIMEOUT)
        call: Any
        sending = None
        if self.role == "decode":
            send_queue.pending_message().heartbeat_ms = heartbeat_ms
            call = DecodeServiceStub(channel).Decode(metadata=self._cluster.metadata())
            sending = asyncio.create_task(_send(send_queue, call))
        else:
            request = WatchRequest(heartbeat_ms=heartbeat_ms)
            call = PrefillServiceStub(channel).Watch(request, metadata=self._cluster.metadata())
        try:
            async for response in call:
                silence.reset()
                if problem := self._receive(response, send_queue):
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

    def _receive(self, response: Any, send_queue: SendQueue[DecodeRequest]) -> str:
        """Returns a reason to end the call, or "" to go on."""
        report = response.report
        worker = self.worker
        if not worker:
            if problem := self._check_worker(report.worker):
                return problem
            worker = self._connect(report.worker, send_queue)
        if report.draining and not worker.draining:
            log.info("the %s worker at %s is draining", self.role, self.address)
            self._on_change()
        if not worker.apply_report(report):
            return "some of its cache events are missing"
        if isinstance(worker, DecodeWorker):
            worker.deliver(response)
        return ""

    def _connect(self, info: WorkerInfo, send_queue: SendQueue[DecodeRequest]) -> Worker:
        worker: Worker
        if self.role == "decode":
            worker = DecodeWorker(self.address, info, send_queue, self._registry)
        else:
            worker = Worker(self.address, info)
        if self._name != self.address:
            worker.kv_authority = worker.kv_authority or self._name
        worker.retired = self._retired
        self.worker = worker
        self.last_identity = worker.identity
        log.info("the %s worker at %s is connected", self.role, self.address)
        self._on_change()
        return worker


async def _send(send_queue: SendQueue[DecodeRequest], call: Any) -> None:
    """Writes the send queue to the call. Given an iterator instead, gRPC would leak a task when the worker ends it."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The reader reports the call's end.
        while True:
            await call.write(await send_queue.take())
