"""Keeps work that grows with a message's size off the event loop, where it would pause every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_INLINE_BYTES = 2000  # less than this costs less than handing it to a thread
_HUGE_BYTES = 256 << 10
_huge_lane = ThreadPoolExecutor(1, "baton-huge")  # taking turns bounds their memory, and holds up only each other


async def run_off_loop(size_bytes: int, work: Callable[[], T]) -> T:
    if size_bytes < _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_huge_lane if size_bytes > _HUGE_BYTES else None, work)
