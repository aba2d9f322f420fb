"""Runs a sequence that is suspected of killing workers by itself, so that another death can be laid at its door."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from baton.core.request import Isolated, Token
from baton.decode_service.jobs import Job
from baton.engine.loop import Engine

_NOTICE_S = 0.05  # for the notice to leave this process. If it is lost, the sequence is only tried once more
_LONGEST_RESPITE_S = 1


class Isolation:
    """Suspects take turns, whichever routers they come from. After each, the others get as long, up to 1 s."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = asyncio.Lock()
        self._suspect: int | None = None
        self._respite_until = 0.0
        self._events: asyncio.Queue[Isolated | Token] = asyncio.Queue()

    def hear(self, event: Isolated | Token) -> None:
        if event.request_id == self._suspect:
            self._events.put_nowait(event)

    async def run(self, job: Job, tokens: int, add: Callable[[], Awaitable[None]]) -> None:
        """To be cancelled if the job ends."""
        request = job.request
        async with self._turn:
            await asyncio.sleep(self._respite_until - time.monotonic())
            began, self._suspect, self._events = time.monotonic(), request.id, asyncio.Queue()
            self._engine.isolate(request.id)
            try:
                event = await self._events.get()
                job.caller.outbox.edit().alone.append(job.sequence_id)
                await asyncio.sleep(_NOTICE_S)
                await add()
                while not isinstance(event, Token) or event.position + 1 < len(request.tokens) + tokens:
                    event = await self._events.get()
            finally:
                self._suspect = None
                self._engine.isolate(None)
                self._respite_until = (now := time.monotonic()) + min(_LONGEST_RESPITE_S, now - began)
