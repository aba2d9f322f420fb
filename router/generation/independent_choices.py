"""Keeps a request's sampled choices running on their workers, as fast as its client reads."""

import asyncio
import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable

from baton.core.errors import RequestError
from baton.router.fleet.continuation import Continuation
from baton.router.fleet.sequence_group import SequenceGroup
from baton.router.generation.validation import ValidRequest
from baton.v1.worker_pb2 import SequenceToken

ChoiceTokens = list[tuple[int, SequenceToken]]  # each with its choice's index

MAX_RUNNING = 256  # This many of one request's choices may run at once.
MAX_UNREAD_TOKENS = 2048


class IndependentChoices:
    """Runs one sequence for each choice. Every request but a beam search runs this way, also when n is 1.

    If the client leaves too many tokens unread, the sequences are cancelled. They are continued once it catches up.
    """

    def __init__(self, request: ValidRequest, group_for: Callable[[int], SequenceGroup]) -> None:
        self._request = request
        self._group_for = group_for  # by prompt
        indices = range(len(request.prompts) * request.n)
        self._choices = {index: self._continuation(index) for index in indices}  # those that have not ended
        # If prompt logprobs are wanted, a prompt's first choice computes them, and its other choices wait for that.
        self._scorers = {index for index in indices if self._choices[index].score_from}
        self._waiting: deque[int] = deque()  # the choices that can be started
        for index in indices:
            first_of_prompt = index - index % request.n
            if index == first_of_prompt or first_of_prompt not in self._scorers:
                self._waiting.append(index)
        self._running: dict[int, None] = {}
        self._unread: ChoiceTokens = []
        self._error: RequestError | None = None
        self._arrived = asyncio.Event()

    async def tokens(self) -> AsyncGenerator[ChoiceTokens, None]:
        """Yields lists, each with all the tokens that have arrived since the previous one."""
        try:
            while True:
                if self._unread:
                    unread, self._unread = self._unread, []
                    yield unread
                    if len(self._unread) < MAX_UNREAD_TOKENS:
                        self._start_waiting()
                elif self._error:
                    raise self._error
                elif self._running:
                    self._arrived.clear()
                    await self._arrived.wait()
                elif self._waiting:
                    self._start_waiting()
                else:
                    return
        finally:
            self._pause()
            self._choices.clear()  # This breaks a reference cycle, so that their tokens are freed at once.

    def end(self, index: int) -> None:
        """Stops a choice for good, because it has finished or has met a stop string."""
        self._cancel(index)
        self._choices.pop(index, None)

    def _continuation(self, index: int) -> Continuation:
        request = self._request
        prompt_index, choice = divmod(index, request.n)
        prompt = request.prompts[prompt_index]
        return Continuation(
            prompt,
            request.shared_start_message,
            functools.partial(self._receive, index),
            max_tokens=prompt.max_tokens,
            choice=choice,
            generated=list(request.resumed.choices.get(index, ())),
            score_from=request.score_from(prompt_index) if choice == 0 else 0,
        )

    def _start_waiting(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING and not self._error:
            index = self._waiting.popleft()
            if continuation := self._choices.get(index):
                self._running[index] = None
                self._group_for(index // self._request.n).start(continuation)

    def _receive(self, index: int, event: SequenceToken | RequestError) -> None:
        self._arrived.set()
        if isinstance(event, RequestError):
            self._error = self._error or event
            return
        self._unread.append((index, event))
        if index in self._scorers and not self._choices[index].score_from:
            self._scorers.remove(index)
            self._waiting.extendleft(reversed(range(index + 1, index + self._request.n)))
        if event.finish_reason:
            self.end(index)
        if len(self._unread) >= MAX_UNREAD_TOKENS:
            self._pause()

    def _pause(self) -> None:
        self._waiting.extendleft(reversed(self._running))
        for index in list(self._running):
            self._cancel(index)

    def _cancel(self, index: int) -> None:
        if index in self._running:
            del self._running[index]
            self._group_for(index // self._request.n).cancel(self._choices[index])
