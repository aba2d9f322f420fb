"""The public API, implemented over a fleet."""

import importlib.metadata
import logging
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.core.errors import Code, RequestError, check_range, expired, overloaded
from baton.core.placement import Demand
from baton.router.config import FleetConfig
from baton.router.fleet import Fleet, Needs
from baton.router.generation import Generation
from baton.router.limits import MAX_TIMEOUT_S
from baton.router.model_text import ModelText
from baton.router.terms import Terms, check_queue
from baton.router.validation import validate
from baton.rpc.aside import aside
from baton.rpc.pieces import Whole
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


class Router:
    """See `Api`. `fleet.run` must be running."""

    def __init__(self, text: ModelText, config: FleetConfig) -> None:
        self.fleet = Fleet(config, text.vocabulary_digest)
        self.text = text
        self.requests = 0  # in flight
        self._version = importlib.metadata.version("baton-llm")

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        self._check_model(request.model)
        identity, terms = self.fleet.identity(patient=True), self._admit(request)

        def prepare() -> tuple[Generation, int]:
            valid = validate(request, self.text, identity)
            return Generation(valid, terms, self.text.vocabulary), valid.start.sampling.seed

        self.requests += 1
        try:
            generation, seed = await aside(request.ByteSize(), prepare)
            request_id, first = uuid.uuid4().hex, True
            async with aclosing(generation.stream()) as responses:
                async for response in responses:
                    if first:
                        response.request_id, response.model, response.seed = request_id, self.text.names[0], seed
                        response.fingerprint, first = terms.fingerprint, False
                    if response.routes:
                        _log_summary(request_id, response)
                    yield response
        finally:
            self.requests -= 1

    async def generate(self, request: pb.GenerateRequest) -> pb.GenerateResponse:
        whole = Whole()
        async with aclosing(self.generate_stream(request)) as responses:
            async for response in responses:
                whole.add(response)
        return whole.response()

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        self._check_model(request.model)
        return await aside(request.ByteSize(), lambda: self.text.prompts.tokenize(request))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self._check_model(request.model)
        identity = self.fleet.identity(patient=True)

        def decode() -> pb.DetokenizeResponse:
            identity.check_ids("token_ids", request.token_ids)
            return pb.DetokenizeResponse(text=self.text.prompts.decode(request.token_ids))

        return await aside(request.ByteSize(), decode)

    async def model_info(self) -> pb.GetModelInfoResponse:
        identity, (prefill_workers, decode_workers) = self.fleet.identity(), self.fleet.connected()
        return pb.GetModelInfoResponse(
            model=self.text.names[0],
            max_model_len=identity.max_model_len,
            vocab_size=identity.vocab_size,
            exact=self.fleet.exact(),
            fingerprint=identity.fingerprint,
            prefill_workers=prefill_workers,
            decode_workers=decode_workers,
            aliases=self.text.names[1:],
            version=self._version,
        )

    def _admit(self, request: pb.GenerateRequest) -> Terms:
        """Refuses what it can before the prompt is tokenized, which is most of what a request costs a router."""
        deadline = None
        if request.HasField("timeout_s"):
            check_range("timeout_s", request.timeout_s, 0, MAX_TIMEOUT_S)
            if not request.timeout_s:
                raise expired()
            deadline = time.monotonic() + request.timeout_s
        if self.requests >= self.fleet.config.max_requests:
            raise overloaded(f"the router already has its limit of {self.requests} requests")
        if not (terms := Terms(self.fleet, deadline, request.resume)).under_way:
            check_queue(self.fleet, self.fleet.place(Demand(1, priority=request.priority), Needs()))
        return terms

    def _check_model(self, name: str) -> None:
        if name and name not in self.text.names:
            message = f"The model {name[:200]!r} does not exist; this server has {self.text.names[0]!r}."
            raise RequestError(Code.NOT_FOUND, message, "model", "MODEL_NOT_FOUND")


def _log_summary(request_id: str, response: pb.GenerateResponse) -> None:
    usage, routes = response.usage, response.routes
    prefill = ", ".join(sorted({route.prefill_worker for route in routes} - {""}))
    blocks = sum(route.transferred_blocks for route in routes)
    log.info(
        "%s: %d prompt tokens (%d cached%s), %d generated on decode %s%s",
        *(request_id[:8], usage.prompt_tokens, usage.cached_tokens),
        f", {blocks} blocks from prefill {prefill}" if prefill else "",
        *(usage.completion_tokens, ", ".join(sorted({route.decode_worker for route in routes}))),
        f", after {moves} failovers" if (moves := sum(route.failovers for route in routes)) else "",
    )
