"""One request's life in the router: from placement to its last token."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

from baton.core.blocks import BLOCK_TOKENS
from baton.core.errors import RequestError
from baton.core.request import Request
from baton.router.detokenizer import Detokenizer
from baton.router.fleet import Fleet
from baton.router.validation import ValidRequest
from baton.router.vocabulary import Vocabulary
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import Provenance, SequenceToken

_sequence_ids = itertools.count()


class Generation:
    def __init__(self, request: ValidRequest, fleet: Fleet, vocabulary: Vocabulary) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary)
        self._placement = fleet.place(len(request.prompt))
        self._decode = fleet.decode[self._placement.decode]
        source = self._placement.source
        self._prefill = fleet.prefill[source.address] if source else None
        self._log: list[SequenceToken] = []  # bounded by max_tokens, however slowly the client reads
        self._error: RequestError | None = None
        self._arrived = asyncio.Event()

    async def stream(self) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Each response holds all the tokens that were waiting."""
        valid, sequence_id = self._request, next(_sequence_ids)
        request = Request(
            id=sequence_id,
            tokens=valid.prompt,
            max_tokens=valid.max_tokens,
            sampling=valid.sampling,
            stop_tokens=valid.stop_tokens,
            top_logprobs=valid.top_logprobs,
            source=self._placement.source,
        )
        self._decode.start(request, self._receive)
        self._decode.load += 1
        if self._prefill:
            self._prefill.load += len(valid.prompt)
        try:
            sent = 0
            while not (sent and self._log[sent - 1].finish_reason):
                if sent < len(self._log):
                    tokens, sent = self._log[sent:], len(self._log)
                    yield self._respond(tokens)
                elif self._error:
                    raise self._error
                else:
                    self._arrived.clear()
                    await self._arrived.wait()
        finally:
            self._decode.cancel(sequence_id)
            self._decode.load -= 1
            self._release_prefill()

    def _receive(self, event: SequenceToken | RequestError) -> None:
        self._release_prefill()
        if isinstance(event, RequestError):
            self._error = event
        else:
            self._log.append(event)
        self._arrived.set()

    def _release_prefill(self) -> None:
        if self._prefill:
            self._prefill.load -= len(self._request.prompt)
            self._prefill = None

    def _respond(self, tokens: list[SequenceToken]) -> pb.GenerateResponse:
        response, text = pb.GenerateResponse(), ""
        choice = response.choices.add(finish_reason=tokens[-1].finish_reason)
        for token in tokens:
            choice.token_ids.append(token.token)
            if token.finish_reason != pb.FINISH_REASON_STOP:
                text += self._detokenizer.add(token.token)
            if token.logprobs:
                chosen, *top = map(self._logprob, token.logprob_tokens, token.logprobs)
                choice.logprobs.add(chosen=chosen, top=top)
        if choice.finish_reason:
            text += self._detokenizer.flush()
            self._summarise(response, self._log[0].provenance)
        choice.text = text
        return response

    def _logprob(self, token_id: int, logprob: float) -> pb.Logprob:
        return pb.Logprob(token_id=token_id, logprob=logprob, token=self._vocabulary.bytes_of(token_id))

    def _summarise(self, response: pb.GenerateResponse, provenance: Provenance) -> None:
        source = self._placement.source
        usage = pb.Usage(
            prompt_tokens=len(self._request.prompt), completion_tokens=len(self._log), cached_tokens=provenance.cached
        )
        route = pb.Route(
            decode_worker=self._placement.decode,
            prefill_worker=source.address if source and provenance.transferred else "",
            transferred_blocks=provenance.transferred // BLOCK_TOKENS,
            transferred_tokens=provenance.transferred,
            computed_tokens=provenance.computed,
        )
        response.MergeFrom(pb.GenerateResponse(usage=usage, route=route))
