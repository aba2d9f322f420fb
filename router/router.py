"""The public API, implemented over a fleet."""

import importlib.metadata
import logging
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from baton.core.errors import Code, RequestError
from baton.router.fleet import Fleet
from baton.router.generation import Generation
from baton.router.model_text import ModelText
from baton.router.validation import validate
from baton.rpc.aside import aside
from baton.rpc.pieces import Whole
from baton.v1 import inference_pb2 as pb

log = logging.getLogger(__name__)


class Router:
    """See `Api`. `fleet.run` must be running."""

    def __init__(self, text: ModelText, decode: Sequence[str], prefill: Sequence[str]) -> None:
        self.fleet = Fleet(decode, prefill, text.config.split, text.vocabulary_digest)
        self.text = text
        self._version = importlib.metadata.version("baton-llm")

    async def generate_stream(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse, None]:
        self._check_model(request.model)
        identity = self.fleet.identity()
        valid = await aside(request.ByteSize(), lambda: validate(request, self.text, identity))
        request_id = uuid.uuid4().hex
        head = pb.GenerateResponse(request_id=request_id, model=self.text.names[0], seed=valid.start.sampling.seed)
        async with aclosing(Generation(valid, self.fleet, self.text.vocabulary).stream()) as responses:
            async for response in responses:
                response.MergeFrom(head)
                head.Clear()
                if response.routes:
                    _log_summary(request_id, response)
                yield response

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
        identity = self.fleet.identity()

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

    def _check_model(self, name: str) -> None:
        if name and name not in self.text.names:
            message = f"The model {name[:200]!r} does not exist; this server has {self.text.names[0]!r}."
            raise RequestError(Code.NOT_FOUND, message, "model", "MODEL_NOT_FOUND")


def _log_summary(request_id: str, response: pb.GenerateResponse) -> None:
    usage, routes = response.usage, response.routes
    prefill = ", ".join(sorted({route.prefill_worker for route in routes} - {""}))
    blocks = sum(route.transferred_blocks for route in routes)
    log.info(
        "%s: %d prompt tokens (%d cached%s), %d generated on decode %s",
        *(request_id[:8], usage.prompt_tokens, usage.cached_tokens),
        f", {blocks} blocks from prefill {prefill}" if prefill else "",
        *(usage.completion_tokens, ", ".join(sorted({route.decode_worker for route in routes}))),
    )
