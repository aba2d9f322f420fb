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


def is_heartbeat(response: GenerateResponse) -> bool:
    return not (response.choices or response.ByteSize())


@contextlib.asynccontextmanager
async def with_heartbeats(write: Write[T], heartbeat: T, interval_s: float) -> AsyncIterator[Write[T]]:
    """Yields what to write with instead. A message sets no timer. An interval of 0 means no heartbeats."""
    if not interval_s:
        yield write
        return
    turn, due = asyncio.Lock(), time.monotonic() + interval_s

    async def write_in_turn(message: T) -> None:
        nonlocal due
        async with turn:
            await write(message)
            due = time.monotonic() + interval_s

    async def beat() -> None:
        with contextlib.suppress(Exception):  # the stream is broken, which its owner is about to learn
            while True:
                await asyncio.sleep(due - time.monotonic())
                if due - time.monotonic() < TIMER_SLACK_S:
                    await write_in_turn(heartbeat)

    beats = asyncio.create_task(beat())
    try:
        try:
            yield write_in_turn
        finally:
            await turn.acquire()  # a stream cannot be ended in the middle of a write
    finally:
        beats.cancel()
