"""Gathers what is to be sent while the previous message is still on its way."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """Merges whatever is already waiting into one message, and never delays anything to do so."""

    def __init__(self, blank: Callable[[], Message]) -> None:
        self._blank = blank
        self._next = blank()
        self._written = asyncio.Event()

    def edit(self) -> Message:
        """The message that goes next. Write to it before the next `await`."""
        self._written.set()
        return self._next

    async def take(self) -> Message:
        await self._written.wait()
        self._written.clear()
        message, self._next = self._next, self._blank()
        return message
