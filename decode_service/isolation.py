"""Runs a sequence alone if a router suspects it of crashing workers, so that another crash proves it the cause."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from baton.core.request import Isolated, Token
from baton.decode_service.jobs import Job
from baton.engine.loop import Engine

# The router is told before the sequence runs, and the message needs this long to leave the process. If a crash loses
# it all the same, the sequence is only tried once more.
_NOTICE_S = 0.05
_MAX_PAUSE_S = 1


class Isolation:
    """Suspects from all routers take turns. After each turn, ordinary sequences get as much time, up to 1 s."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = asyncio.Lock()
        self._suspect: int | None = None
        self._next_turn_at = 0.0
        self._events: asyncio.Queue[Isolated | Token] = asyncio.Queue()

    def on_event(self, event: Isolated | Token) -> None:
        if event.request_id == self._suspect:
            self._events.put_nowait(event)

    async def run(self, job: Job, tokens: int, add: Callable[[], Awaitable[None]]) -> None:
        """Reserves the engine, calls `add`, and waits for `tokens` new tokens. Cancel it if the job ends sooner."""
        request = job.request
        async with self._lock:
            await asyncio.sleep(self._next_turn_at - time.monotonic())
            began = time.monotonic()
            self._suspect = request.id
            self._events = asyncio.Queue()
            self._engine.isolate(request.id)
            try:
                event = await self._events.get()  # the Isolated event, which says that nothing else is running
                job.stream.send_queue.pending_message().alone.append(job.sequence_id)
                await asyncio.sleep(_NOTICE_S)
                await add()
                while not isinstance(event, Token) or event.position + 1 < len(request.tokens) + tokens:
                    event = await self._events.get()
            finally:
                self._suspect = None
                self._engine.isolate(None)
                now = time.monotonic()
                self._next_turn_at = now + min(_MAX_PAUSE_S, now - began)
