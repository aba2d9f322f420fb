"""Gathers what is to be sent while the previous message is still on its way."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Message = TypeVar("Message")

_FULL_BYTES = 1 << 20


class SendQueue(Generic[Message]):
    """Merges whatever is already waiting into one message, and never delays anything to do so."""

    def __init__(self, blank: Callable[[], Message]) -> None:
        self._blank = blank
        self._waiting: deque[Message] = deque()
        self._last_bytes = 0
        self._written = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def edit(self, size: int = 0) -> Message:
        """The message to which to add about `size` bytes, before the next `await`."""
        if not self._waiting or self._last_bytes > _FULL_BYTES:  # one past gRPC's limit would end everyone's call
            self._waiting.append(self._blank())
            self._last_bytes = 0
        self._last_bytes += size
        self._written.set()
        return self._waiting[-1]

    async def take(self) -> Message:
        await self._written.wait()
        if len(self._waiting) == 1:
            self._written.clear()
        return self._waiting.popleft()
