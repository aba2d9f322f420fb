"""One request's life in the router: from placement to its last token."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

from baton.core.errors import RequestError
from baton.router.beam_search import BeamSearch
from baton.router.choice import ChoiceWriter, describe_logprobs
from baton.router.fleet import Fleet
from baton.router.token_log import TokenLog, Tokens
from baton.router.trip import Trip
from baton.router.validation import ValidRequest
from baton.router.vocabulary import Vocabulary
from baton.v1 import inference_pb2 as pb


class Generation:
    def __init__(self, request: ValidRequest, fleet: Fleet, vocabulary: Vocabulary) -> None:
        self._request = request
        self._fleet = fleet
        self._vocabulary = vocabulary
        self._trips: dict[int, Trip] = {}  # by prompt
        self._held = ExitStack()
        self._source = (
            BeamSearch(request, request.beams, self._trip) if request.beams else TokenLog(request, self._trip)
        )
        self._writers: dict[int, ChoiceWriter] = {}  # by choice
        self._unfinished = len(request.prompts) * request.n
        self._echoed: set[int] = set()

    async def stream(self) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Each response holds all the tokens that were waiting."""
        try:
            with self._held:
                async with aclosing(self._source.tokens()) as batches:
                    while self._unfinished:
                        yield self._respond(await anext(batches))
        except RequestError as error:
            if error.field != "grammar":
                raise
            raise error.about(self._request.grammar_field) from error

    def _trip(self, index: int) -> Trip:
        """A prompt is placed when its turn comes, so that the load of those before it counts."""
        if index not in self._trips:
            trip = Trip(self._fleet, self._request.prompts[index], self._request.scores_prompt)
            self._trips[index] = self._held.enter_context(trip)
        return self._trips[index]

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
        response.routes.extend(trip.route() for _, trip in sorted(self._trips.items()))
        usage = pb.Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in self._request.prompts),
            completion_tokens=sum(writer.tokens for writer in self._writers.values()),
            cached_tokens=sum(route.cached_tokens for route in response.routes),
            reasoning_tokens=sum(writer.reasoning_tokens for writer in self._writers.values()),
        )
        response.usage.CopyFrom(usage)
