"""Batches what is to be sent on a stream while the previous message is still being written."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Message = TypeVar("Message")

_FULL_BYTES = 1 << 20  # a message beyond gRPC's limit would end the stream, and every request on it


class SendQueue(Generic[Message]):
    """Merges whatever is already waiting into one message, and never delays anything to do so."""

    def __init__(self, new_message: Callable[[], Message]) -> None:
        self._new_message = new_message
        self._waiting: deque[Message] = deque()
        self._last_bytes = 0
        self._not_empty = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def pending_message(self, adding_bytes: int = 0) -> Message:
        """Returns a message that is queued to be sent. The caller adds to it before its next `await`."""
        if not self._waiting or self._last_bytes > _FULL_BYTES:
            self._waiting.append(self._new_message())
            self._last_bytes = 0
        self._last_bytes += adding_bytes
        self._not_empty.set()
        return self._waiting[-1]

    async def take(self) -> Message:
        await self._not_empty.wait()
        if len(self._waiting) == 1:
            self._not_empty.clear()
        return self._waiting.popleft()
