"""Keeps a stream that is waiting from looking idle to a proxy."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from baton.rpc.config import TIMER_SLACK_S
from baton.v1.inference_pb2 import GenerateResponse

T = TypeVar("T")
Write = Callable[[T], Awaitable[None]]

MIN_WORKER_HEARTBEAT_S = 0.05  # a worker sends heartbeats no more often than this, whatever its caller asks


def is_heartbeat(response: GenerateResponse) -> bool:
    return not (response.choices or response.ByteSize())


@contextlib.asynccontextmanager
async def with_heartbeats(write: Write[T], heartbeat: T, interval_s: float) -> AsyncIterator[Write[T]]:
    """Yields a replacement for `write`, and writes `heartbeat` whenever that has not been used for an interval.

    Writing a message only moves the due time, which is cheaper than setting a timer. An interval of 0 turns it off.
    """
    if not interval_s:
        yield write
        return
    write_lock = asyncio.Lock()
    due = time.monotonic() + interval_s

    async def locked_write(message: T) -> None:
        nonlocal due
        async with write_lock:
            await write(message)
            due = time.monotonic() + interval_s

    async def send_heartbeats() -> None:
        with contextlib.suppress(Exception):  # the stream is broken, which its owner is about to learn
            while True:
                await asyncio.sleep(due - time.monotonic())
                if due - time.monotonic() < TIMER_SLACK_S:
                    await locked_write(heartbeat)

    sending = asyncio.create_task(send_heartbeats())
    try:
        try:
            yield locked_write
        finally:
            await write_lock.acquire()  # a stream cannot be ended in the middle of a write
    finally:
        sending.cancel()
