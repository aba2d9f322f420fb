"""Runs beam search as a loop of one-token continuations. Beams share their KV through the worker's prefix cache."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from baton.core.errors import RequestError
from baton.core.request import MAX_TOP_LOGPROBS
from baton.router.fleet.continuation import Continuation
from baton.router.fleet.sequence_group import SequenceGroup
from baton.router.generation.independent_choices import ChoiceTokens
from baton.router.generation.validation import BeamSettings, ValidRequest
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import SequenceToken


@dataclass(frozen=True)
class _Beam:
    # For each token: the worker's answer at that position, and the index in its logprobs that this beam took.
    # Index 0 is the token that the worker sampled, and the likeliest tokens follow it.
    steps: tuple[tuple[SequenceToken, int], ...] = ()
    logprob: float = 0

    @property
    def tokens(self) -> list[int]:
        return [answer.logprob_tokens[index] for answer, index in self.steps]


class BeamSearch:
    """Ranks and stops as transformers does by default."""

    def __init__(self, request: ValidRequest, beams: BeamSettings, group_for: Callable[[int], SequenceGroup]) -> None:
        self._request = request
        self._beams = beams
        self._group_for = group_for
        self._stop_tokens = frozenset(request.shared_start_message.stop_tokens)
        # Each step needs enough candidates that `width` of them can go on, even if every stop token is among them.
        candidates = beams.width + len(self._stop_tokens)
        self._shared_start_message = copy.copy(request.shared_start_message)
        self._shared_start_message.logprobs = min(
            MAX_TOP_LOGPROBS, max(candidates, request.shared_start_message.logprobs)
        )
        self._ended: set[int] = set()  # the indices of the choices that need no more tokens

    async def tokens(self) -> AsyncGenerator[ChoiceTokens, None]:
        n = self._request.n
        for prompt_index in range(len(self._request.prompts)):
            first_choice = prompt_index * n
            if self._ended.issuperset(range(first_choice, first_choice + n)):
                continue  # The client already had this prompt's choices when it resumed.
            group = self._group_for(prompt_index)
            *scored, first = await self._continue(group, [], score_from=self._request.score_from(prompt_index))
            best = await self._search(group, first)
            tokens = [(first_choice, token) for token in scored]
            for rank, beam in enumerate(best[:n]):
                tokens += [(first_choice + rank, token) for token in self._as_sampled(beam)]
            yield tokens

    def end(self, index: int) -> None:
        self._ended.add(index)

    async def _search(self, group: SequenceGroup, first: SequenceToken) -> list[_Beam]:
        """Returns the finished beams, best first."""
        width = self._beams.width
        running = [_Beam()]
        answers = [first]
        finished: list[_Beam] = []
        while True:
            is_last_step = len(running[0].steps) + 1 == group.prompt.max_tokens
            running, ended = self._extend(running, answers, is_last_step)
            finished = sorted(finished + ended, key=self._score, reverse=True)[:width]
            if not running:
                return finished
            if len(finished) == width and self._score(running[0]) <= self._score(finished[-1]):
                return finished
            answers = await self._continue_all(group, running)

    def _extend(
        self, beams: list[_Beam], answers: list[SequenceToken], is_last_step: bool
    ) -> tuple[list[_Beam], list[_Beam]]:
        """Returns the best `width` extensions that go on, and those among the best `width` of all that end."""
        width = self._beams.width
        candidates = [
            (beam.logprob + answer.logprobs[index], beam, answer, index)
            for beam, answer in zip(beams, answers, strict=True)
            for index in range(1, len(answer.logprobs))
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        running: list[_Beam] = []
        ended: list[_Beam] = []
        for rank, (logprob, beam, answer, index) in enumerate(candidates):
            ends = is_last_step or answer.logprob_tokens[index] in self._stop_tokens
            if ends and rank < width:
                ended.append(_Beam((*beam.steps, (answer, index)), logprob))
            elif not ends and len(running) < width:
                running.append(_Beam((*beam.steps, (answer, index)), logprob))
        return running, ended

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.steps) ** self._beams.length_penalty)

    async def _continue_all(self, group: SequenceGroup, beams: list[_Beam]) -> list[SequenceToken]:
        tasks = [asyncio.create_task(self._continue(group, beam.tokens)) for beam in beams]
        try:
            return [answer for (answer,) in await asyncio.gather(*tasks)]
        finally:
            for task in tasks:
                task.cancel()

    async def _continue(self, group: SequenceGroup, generated: list[int], score_from: int = 0) -> list[SequenceToken]:
        """Returns any scored tokens of the prompt, followed by the one token that comes after `generated`."""
        events: asyncio.Queue[SequenceToken | RequestError] = asyncio.Queue()
        continuation = Continuation(
            group.prompt,
            self._shared_start_message,
            events.put_nowait,
            max_tokens=len(generated) + 1,
            generated=generated,
            score_from=score_from,
        )
        group.start(continuation)
        tokens = []
        try:
            while True:
                event = await events.get()
                if isinstance(event, RequestError):
                    raise event
                tokens.append(event)
                if event.finish_reason:
                    return tokens
        finally:
            group.cancel(continuation)

    def _as_sampled(self, beam: _Beam) -> list[SequenceToken]:
        """Returns the tokens that a worker would have sent, had it sampled this beam."""
        top = range(1, 1 + self._request.shared_start_message.logprobs)
        tokens = [
            SequenceToken(
                position=answer.position,
                token=answer.logprob_tokens[taken],
                logprob_tokens=[answer.logprob_tokens[i] for i in (taken, *top)],
                logprobs=[answer.logprobs[i] for i in (taken, *top)],
            )
            for answer, taken in beam.steps
        ]
        stopped = tokens[-1].token in self._stop_tokens
        tokens[-1].finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
        return tokens
