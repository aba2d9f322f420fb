"""The timer that gives up on a peer which has been silent for too long.

It counts its own ticks instead of reading a clock. If this process is paused, for however long, the pause costs one
tick, so the peer is not blamed for it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import TypeVar

from baton.core.errors import Code, RequestError

T = TypeVar("T")

_MIN_TICKS_PER_TIMEOUT = 10
_MAX_TICK_S = 0.1


@dataclass
class SilenceTimer:
    """Its owner calls `tick` at regular intervals, and `reset` whenever the peer is heard."""

    timeout_s: float
    _silent_s: float = 0

    def reset(self) -> None:
        self._silent_s = 0

    def tick(self, interval_s: float) -> bool:
        """Returns whether the timeout has passed. The first tick after a reset is not counted, as it may come early."""
        expired = self._silent_s >= self.timeout_s
        self._silent_s += interval_s
        return expired


@contextlib.asynccontextmanager
async def silence_timeout(timeout_s: float) -> AsyncIterator[SilenceTimer]:
    """Like `asyncio.timeout`, but the block may reset the timer that it is given. The event loop does the ticking."""
    loop = asyncio.get_running_loop()
    timer = SilenceTimer(timeout_s)
    interval_s = min(_MAX_TICK_S, timeout_s / _MIN_TICKS_PER_TIMEOUT)
    next_tick: asyncio.TimerHandle

    def tick() -> None:
        nonlocal next_tick
        if timer.tick(interval_s):
            timeout.reschedule(loop.time())
        else:
            next_tick = loop.call_later(interval_s, tick)

    async with asyncio.timeout(None) as timeout:
        next_tick = loop.call_later(interval_s, tick)
        try:
            yield timer
        finally:
            next_tick.cancel()


async def wait_for_caller(operation: Awaitable[T], timeout_s: float) -> T:
    """Awaits a server's read or write, and fails the call if the caller holds it up for too long."""
    try:
        async with silence_timeout(timeout_s):
            return await operation
    except TimeoutError as error:
        raise RequestError(Code.DEADLINE_EXCEEDED, f"the caller was silent for {timeout_s:g} s") from error
