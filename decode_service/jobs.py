"""What the decode service keeps about each router and each of its sequences."""

import asyncio
import time
from dataclasses import dataclass, field

from baton.core.errors import RequestError
from baton.core.request import Request
from baton.rpc import wire
from baton.rpc.send_queue import SendQueue
from baton.telemetry.spans import Span
from baton.v1.inference_pb2 import Timing
from baton.v1.kv_transfer_pb2 import Claim
from baton.v1.worker_pb2 import DecodeResponse


@dataclass(eq=False)
class RouterStream:
    """One router's call. Routers number their sequences independently, so the engine gets ids of our own."""

    outbox: SendQueue[DecodeResponse] = field(default_factory=lambda: SendQueue(DecodeResponse))
    jobs: "dict[int, Job]" = field(default_factory=dict)  # by sequence id

    def fail(self, sequence_id: int, error: RequestError) -> None:
        self.outbox.edit(len(error.message)).failures.append(wire.encode_failure(error, sequence_id))


@dataclass(eq=False)
class Job:
    """A request, whom it is for, and its times up to the first token."""

    request: Request
    caller: RouterStream
    sequence_id: int
    deadline: float | None
    span: Span
    claim: Claim
    prefill_authority: str
    pending: list[asyncio.Task[None] | asyncio.TimerHandle] = field(default_factory=list)  # cancelled when it ends
    arrived: float = field(default_factory=time.monotonic)
    admitted: float = 0
    transfer_ms: float = 0

    def timing(self) -> Timing:
        queue_ms, since_ms = (self.admitted - self.arrived) * 1000, (time.monotonic() - self.admitted) * 1000
        return Timing(queue_ms=queue_ms, prefill_ms=since_ms - self.transfer_ms, transfer_ms=self.transfer_ms)
