"""Keeps a request's sampled choices running on their workers, as fast as its client reads."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from baton.core.errors import RequestError
from baton.router.trip import Trip
from baton.router.validation import ValidRequest
from baton.v1.worker_pb2 import SequenceToken

Tokens = list[tuple[int, SequenceToken]]  # each with its choice's index

MAX_RUNNING = 256  # of one request's choices
MAX_UNREAD_TOKENS = 2048


@dataclass
class _Choice:
    generated: list[int] = field(default_factory=list)
    unscored: int = 0  # the next position of the prompt to score; 0 if it scores none
    ended: bool = False


class TokenLog:
    """When too many tokens are unread, the sequences are cancelled. They continue from the log once they are read."""

    def __init__(self, request: ValidRequest, trip_for: Callable[[int], Trip]) -> None:
        self._request = request
        self._trip_for = trip_for  # by prompt
        count, n = len(request.prompts) * request.n, request.n
        self._choices = [_Choice(unscored=int(request.scores_prompt and not index % n)) for index in range(count)]
        # A prompt is scored by its first choice, and the others wait for that.
        self._due = deque(range(0, count, n if request.scores_prompt else 1))
        self._running: dict[int, int] = {}  # choice index to sequence id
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
                    if not self._error and len(self._unread) < MAX_UNREAD_TOKENS:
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

    def end(self, index: int) -> None:
        """No more of this choice's tokens are wanted."""
        self._choices[index].ended = True
        self._cancel(index)

    def _start_due(self) -> None:
        while self._due and len(self._running) < MAX_RUNNING:
            index = self._due.popleft()
            if not (choice := self._choices[index]).ended:
                prompt, number = divmod(index, self._request.n)
                receiver = functools.partial(self._receive, index)
                self._running[index] = self._trip_for(prompt).start(
                    self._request.start, choice.generated, receiver, choice=number, score_from=choice.unscored
                )

    def _receive(self, index: int, event: SequenceToken | RequestError) -> None:
        self._arrived.set()
        if isinstance(event, RequestError):
            self._error = event
            return
        choice, trip = self._choices[index], self._trip_for(index // self._request.n)
        self._unread.append((index, event))
        trip.record(event)
        if event.position < len(trip.prompt.tokens):
            choice.unscored = event.position + 1
        else:
            choice.generated.append(event.token)
            if choice.unscored:
                choice.unscored = 0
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
        if (sequence_id := self._running.pop(index, None)) is not None:
            self._trip_for(index // self._request.n).cancel(sequence_id)
