"""Keeps work that grows with a message's size off the event loop, where it would pause every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_INLINE_BYTES = 2000  # smaller work costs less than handing it to a thread
_HUGE_BYTES = 256 << 10
# Huge messages take turns on one thread, which bounds their memory and delays only other huge ones.
_huge_executor = ThreadPoolExecutor(1, "baton-huge")


async def run_off_loop(size_bytes: int, work: Callable[[], T]) -> T:
    if size_bytes < _INLINE_BYTES:
        return work()
    executor = _huge_executor if size_bytes > _HUGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, work)
