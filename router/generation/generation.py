"""One request's life in the router: from placement to its last token."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, suppress

from baton.core.errors import RequestError, expired, invalid
from baton.models.vocabulary import Vocabulary
from baton.router.fleet.terms import Terms
from baton.router.fleet.trip import Trip
from baton.router.generation.beam_search import BeamSearch
from baton.router.generation.choice import ChoiceWriter, describe_logprobs
from baton.router.generation.resumption import replay
from baton.router.generation.token_log import TokenLog, Tokens
from baton.router.generation.validation import ValidRequest
from baton.router.text.grammar import blame
from baton.rpc.config import TIMER_SLACK_S
from baton.v1 import inference_pb2 as pb


class Trips(ExitStack):
    """A prompt is placed when its turn comes, so that the load of those before it counts."""

    def __init__(self, request: ValidRequest, terms: Terms) -> None:
        super().__init__()
        self._request = request
        self._terms = terms
        self._trips: dict[int, Trip] = {}

    def get(self, prompt: int) -> Trip:
        if prompt not in self._trips:
            trip = Trip(self._terms, self._request.prompts[prompt], self._request.demands[prompt])
            self._trips[prompt] = self.enter_context(trip)
        return self._trips[prompt]

    def routes(self) -> list[pb.Route]:
        """That of a prompt which was finished before the request was resumed is empty."""
        trips = map(self._trips.get, range(len(self._request.prompts)))
        return [trip.account.route() if trip else pb.Route() for trip in trips]


class Generation:
    def __init__(self, request: ValidRequest, terms: Terms, vocabulary: Vocabulary) -> None:
        """Slow if it resumes a long answer, and safe on any thread."""
        self._request = request
        self._terms = terms
        self._vocabulary = vocabulary
        self._trips = Trips(request, terms)
        trip_for = self._trips.get
        self._source = BeamSearch(request, request.beams, trip_for) if request.beams else TokenLog(request, trip_for)
        self._writers: dict[int, ChoiceWriter] = {}  # by choice
        self._unfinished = len(request.prompts) * request.n
        self._echoed = {*request.resumed.echoed_tokens, *(index // request.n for index in request.resumed.choices)}
        for index, generated in request.resumed.choices.items():
            self._catch_up(index, generated)

    async def stream(self) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Each response holds all the tokens that were waiting."""
        try:
            with self._trips:
                if deadline := self._terms.deadline:  # for a client that has stopped reading
                    timer = asyncio.get_running_loop().call_later(deadline - time.monotonic(), self._trips.close)
                    self._trips.callback(timer.cancel)
                async with aclosing(self._source.tokens()) as batches:
                    if not self._unfinished:
                        yield self._respond([])
                    while self._unfinished:
                        yield self._respond(await self._in_time(batches))
        except RequestError as error:
            if error.field != "grammar":
                raise
            raise blame(error, self._request.grammar_field, self._request.syntax) from error

    async def _in_time(self, batches: AsyncGenerator[Tokens, None]) -> Tokens:
        if not (deadline := self._terms.deadline):
            return await anext(batches)
        if (left_s := deadline - time.monotonic()) > TIMER_SLACK_S:  # no trip may start once the timer has closed them
            with suppress(TimeoutError):
                async with asyncio.timeout(left_s):
                    return await anext(batches)
        raise expired()

    def _catch_up(self, index: int, generated: Sequence[int]) -> None:
        """Write what the client has again, and throw it away: that leaves the same text held back."""
        request = self._request
        writer = self._writers[index] = ChoiceWriter(request, index, self._vocabulary)
        prompt, stop_tokens = request.prompts[index // request.n], frozenset(request.start.stop_tokens)
        for token in replay(generated or [0] * request.prompt_only, prompt, stop_tokens):
            if writer.finished:
                raise invalid("resume.choices", f"has tokens after the end of choice {index}")
            writer.add(token, pb.Choice())
        if writer.finished:
            self._source.end(index)
            self._unfinished -= 1
        elif request.beams:
            raise invalid("resume.choices", f"has only part of choice {index}, but beams come whole")

    def _respond(self, tokens: Tokens) -> pb.GenerateResponse:
        request, response = self._request, pb.GenerateResponse()
        pieces: dict[int, pb.Choice] = {}
        for index, token in tokens:
            prompt = index // request.n
            if request.echo and prompt not in self._echoed:
                response.prompts.append(self._begin_echo(prompt))
            if token.position < len(request.prompts[prompt].tokens):
                if not response.prompts or response.prompts[-1].index != prompt:
                    response.prompts.add(index=prompt)
                response.prompts[-1].token_ids.append(token.token)
                response.prompts[-1].logprobs.append(describe_logprobs(token, self._vocabulary))
                continue
            if index not in self._writers:
                self._writers[index] = ChoiceWriter(request, index, self._vocabulary)
            if (writer := self._writers[index]).finished:
                continue  # the worker had not yet heard of its stop string
            if index not in pieces:
                pieces[index] = response.choices.add(index=index)
            writer.add(token, pieces[index])
            if writer.finished:
                self._source.end(index)
                self._unfinished -= 1
        if not self._unfinished:
            self._summarise(response)
        return response

    def _begin_echo(self, index: int) -> pb.Echo:
        self._echoed.add(index)
        prompt = self._request.prompts[index]
        if not self._request.scores_prompt:
            return pb.Echo(index=index, text=prompt.echo, token_ids=prompt.tokens)
        first = pb.Logprob(token_id=prompt.tokens[0], token=self._vocabulary.bytes_of(prompt.tokens[0]))
        return pb.Echo(index=index, text=prompt.echo, token_ids=prompt.tokens[:1], logprobs=[{"chosen": first}])

    def _summarise(self, response: pb.GenerateResponse) -> None:
        response.routes.extend(self._trips.routes())
        usage = pb.Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self._request.prompts),
            completion_tokens=sum(writer.tokens for writer in self._writers.values()),
            cached_tokens=sum(route.cached_tokens for route in response.routes),
            reasoning_tokens=sum(writer.reasoning_tokens for writer in self._writers.values()),
        )
        response.usage.CopyFrom(usage)
