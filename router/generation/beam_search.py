"""Beam search, as a loop of one-token continuations. The worker's prefix cache does the sharing between beams."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from baton.core.errors import RequestError
from baton.core.request import MAX_TOP_LOGPROBS
from baton.router.fleet.continuation import Continuation
from baton.router.fleet.trip import Trip
from baton.router.generation.token_log import Tokens
from baton.router.generation.validation import Beams, ValidRequest
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import SequenceToken


@dataclass(frozen=True)
class _Beam:
    steps: tuple[tuple[SequenceToken, int], ...] = ()  # a worker's answer, and the place in its logprobs that was taken
    logprob: float = 0

    @property
    def tokens(self) -> list[int]:
        return [answer.logprob_tokens[place] for answer, place in self.steps]


class BeamSearch:
    """Ranks and stops as transformers does by default."""

    def __init__(self, request: ValidRequest, beams: Beams, trip_for: Callable[[int], Trip]) -> None:
        self._request = request
        self._beams = beams
        self._trip_for = trip_for
        self._stop_tokens = frozenset(request.start.stop_tokens)
        # Enough candidates that `width` of them go on, whichever are stop tokens.
        self._common = copy.copy(request.start)
        self._common.logprobs = min(MAX_TOP_LOGPROBS, max(beams.width + len(self._stop_tokens), request.start.logprobs))
        self._ended: set[int] = set()

    async def tokens(self) -> AsyncGenerator[Tokens, None]:
        n = self._request.n
        for prompt in range(len(self._request.prompts)):
            if self._ended.issuperset(range(prompt * n, prompt * n + n)):
                continue  # the client had it before it resumed
            trip = self._trip_for(prompt)
            *scored, first = await self._continue(trip, [], score_from=self._request.unscored(prompt))
            best = await self._search(trip, first)
            yield [(prompt * n, token) for token in scored] + [
                (prompt * n + rank, token) for rank, beam in enumerate(best[:n]) for token in self._spell_out(beam)
            ]

    def end(self, index: int) -> None:
        self._ended.add(index)

    async def _search(self, trip: Trip, first: SequenceToken) -> list[_Beam]:
        width, running, answers, finished = self._beams.width, [_Beam()], [first], list[_Beam]()
        while True:
            options = [
                (beam.logprob + answer.logprobs[place], beam, answer, place)
                for beam, answer in zip(running, answers, strict=True)
                for place in range(1, len(answer.logprobs))
            ]
            last, running = len(running[0].steps) + 1 == trip.prompt.max_tokens, []
            for rank, (logprob, beam, answer, place) in enumerate(sorted(options, key=lambda option: -option[0])):
                ends = last or answer.logprob_tokens[place] in self._stop_tokens
                if rank < width if ends else len(running) < width:
                    (finished if ends else running).append(_Beam((*beam.steps, (answer, place)), logprob))
            finished = sorted(finished, key=self._score, reverse=True)[:width]
            if not running or (len(finished) == width and self._score(running[0]) <= self._score(finished[-1])):
                return finished
            answers = await self._continue_all(trip, running)

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.steps) ** self._beams.length_penalty)

    async def _continue_all(self, trip: Trip, beams: list[_Beam]) -> list[SequenceToken]:
        tasks = [asyncio.create_task(self._continue(trip, beam.tokens)) for beam in beams]
        try:
            return [answer for (answer,) in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()

    async def _continue(self, trip: Trip, generated: list[int], score_from: int = 0) -> list[SequenceToken]:
        """Any scored tokens, then the next one."""
        events: asyncio.Queue[SequenceToken | RequestError] = asyncio.Queue()
        one_more = len(generated) + 1
        continuation = Continuation(trip.prompt, self._common, events.put_nowait, one_more, 0, generated, score_from)
        trip.start(continuation)
        tokens = []
        try:
            while not isinstance(event := await events.get(), RequestError):
                tokens.append(event)
                if event.finish_reason:
                    return tokens
            raise event
        finally:
            trip.cancel(continuation)

    def _spell_out(self, beam: _Beam) -> list[SequenceToken]:
        """The tokens that a worker would have sent, had it sampled this beam."""
        top = range(1, 1 + self._request.start.logprobs)
        tokens = [
            SequenceToken(
                position=answer.position,
                token=answer.logprob_tokens[place],
                logprob_tokens=[answer.logprob_tokens[i] for i in (place, *top)],
                logprobs=[answer.logprobs[i] for i in (place, *top)],
            )
            for answer, place in beam.steps
        ]
        stopped = tokens[-1].token in self._stop_tokens
        tokens[-1].finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
        return tokens
