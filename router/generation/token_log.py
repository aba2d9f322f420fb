"""Keeps a request's sampled choices running on their workers, as fast as its client reads."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable

from baton.core.errors import RequestError
from baton.router.fleet.continuation import Continuation
from baton.router.fleet.trip import Trip
from baton.router.generation.validation import ValidRequest
from baton.v1.worker_pb2 import SequenceToken

Tokens = list[tuple[int, SequenceToken]]  # each with its choice's index

MAX_RUNNING = 256  # of one request's choices
MAX_UNREAD_TOKENS = 2048


class TokenLog:
    """When too many tokens are unread, the sequences are cancelled. They continue from the log once they are read."""

    def __init__(self, request: ValidRequest, trip_for: Callable[[int], Trip]) -> None:
        self._request = request
        self._trip_for = trip_for  # by prompt
        indices, n = range(len(request.prompts) * request.n), request.n
        self._choices = {index: self._continuation(index) for index in indices}  # those that have not ended
        # A prompt is scored by its first choice, and the others wait for that.
        self._scorers = {index for index in indices if self._choices[index].unscored}
        self._due = deque(index for index in indices if not index % n or index - index % n not in self._scorers)
        self._running: dict[int, None] = {}
        self._unread: Tokens = []
        self._error: RequestError | None = None
        self._arrived = asyncio.Event()

    async def tokens(self) -> AsyncGenerator[Tokens, None]:
        """Each list holds all the tokens that were waiting."""
        try:
            while True:
                if self._unread:
                    unread, self._unread = self._unread, []
                    yield unread
                    if len(self._unread) < MAX_UNREAD_TOKENS:
                        self._start_due()
                elif self._error:
                    raise self._error
                elif self._running:
                    self._arrived.clear()
                    await self._arrived.wait()
                elif self._due:
                    self._start_due()
                else:
                    return
        finally:
            self._pause()
            self._choices.clear()  # they refer to this, and would leave their tokens to the garbage collector

    def end(self, index: int) -> None:
        """No more of this choice's tokens are wanted."""
        self._cancel(index)
        self._choices.pop(index, None)

    def _continuation(self, index: int) -> Continuation:
        request = self._request
        number, choice = divmod(index, request.n)
        prompt, receiver = request.prompts[number], functools.partial(self._receive, index)
        generated, unscored = list(request.resumed.choices.get(index, ())), 0 if choice else request.unscored(number)
        return Continuation(prompt, request.start, receiver, prompt.max_tokens, choice, generated, unscored)

    def _start_due(self) -> None:
        while self._due and len(self._running) < MAX_RUNNING and not self._error:
            if continuation := self._choices.get(index := self._due.popleft()):
                self._running[index] = None
                self._trip_for(index // self._request.n).start(continuation)

    def _receive(self, index: int, event: SequenceToken | RequestError) -> None:
        self._arrived.set()
        if isinstance(event, RequestError):
            self._error = self._error or event
            return
        self._unread.append((index, event))
        if index in self._scorers and not self._choices[index].unscored:
            self._scorers.remove(index)
            self._due.extendleft(reversed(range(index + 1, index + self._request.n)))
        if event.finish_reason:
            self.end(index)
        if len(self._unread) >= MAX_UNREAD_TOKENS:
            self._pause()

    def _pause(self) -> None:
        self._due.extendleft(reversed(self._running))
        for index in list(self._running):
            self._cancel(index)

    def _cancel(self, index: int) -> None:
        if index in self._running:
            del self._running[index]
            self._trip_for(index // self._request.n).cancel(self._choices[index])
